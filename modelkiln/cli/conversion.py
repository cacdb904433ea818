"""The work of the commands `modelkiln convert` and `modelkiln inspect`."""

import contextlib
import filecmp
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.cli import printing, progress
from modelkiln.cli.processes import checked_settings
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Options
from modelkiln.contract.report import Report
from modelkiln.contract.steps import ENGINE, INITIAL_STATE, LOG, data_file, main_artifact
from modelkiln.public import conversion
from modelkiln.public.client import Client
from modelkiln.public.conversion import Conversion
from modelkiln.public.earlier_results import PREVIOUS, results_in, set_aside
from modelkiln.public.errors import ConversionFailed
from modelkiln.public.local import LocalJob
from modelkiln.public.request import named_files


@dataclass(frozen=True)
class Request:
    """What the flags of `convert` say, besides the model and the place of its result."""

    options: str
    from_flags: dict[str, Any]
    samples: list[Path]
    server: str | None


@dataclass(frozen=True)
class _Ending:
    status: int
    report: Report | None
    facts: dict[str, Any]  # The keys of the JSON object, besides the report.


def convert(paths: list[Path], output: Path, request: Request, *, as_json: bool) -> int:
    checked_settings()
    ending = _convert_one(paths, output, request, shows_decisions=not as_json)
    if as_json:
        printing.print_outcome(ending.report, as_json=True, **ending.facts)
    elif ending.report and not ending.status:
        printing.print_result(ending.report)
        print(f"{ending.facts['path']}: validation {ending.report.validation.verdict}")
    return ending.status


def convert_each(paths: list[Path], output: Path, request: Request, *, as_json: bool) -> int:
    """Convert each path as a model of its own, into a subfolder with its name. One that fails stops no other."""
    checked_settings()
    objects, rows, worst = [], [], 0
    for path, name in zip(paths, _folder_names(paths), strict=True):
        printing.print_to_stderr(f"Converting {path}")
        started = time.monotonic()
        ending = _convert_one([path], output / name, request, shows_decisions=not as_json)
        objects.append(printing.as_an_object(ending.report, model=str(path), **ending.facts))
        rows.append([str(path), *_summary(ending), f"{time.monotonic() - started:.0f}", str(output / name)])
        worst = max(worst, ending.status)
    if as_json:
        print(json.dumps(objects, indent=2))
    else:
        printing.print_table(["Model", "Result", "Largest error", "Warnings", "Seconds", "Folder"], rows)
    return worst


def _folder_names(paths: list[Path]) -> Iterator[str]:
    """A name for each model. Its file's suffix is left out, and a number tells those of one name apart."""
    taken: set[str] = set()
    for path in paths:
        stem = name = path.stem if path.is_file() else path.resolve().name.removeprefix("hf:") or "model"
        number = 1
        while name in taken or name.endswith((".onnx", ".plan")):
            name = f"{stem}-{(number := number + 1)}"
        taken.add(name)
        yield name


def _summary(ending: _Ending) -> list[str]:
    report = ending.report or Report()
    validation = report.reduction.validation if report.reduction else report.validation
    result = ending.facts["error"]["code"] if ending.status else validation.verdict
    return [result, printing.figure(printing.largest_error(validation)), str(len(report.warnings))]


def _convert_one(paths: list[Path], output: Path, request: Request, *, shows_decisions: bool) -> _Ending:
    is_one_file = output.suffix in (".onnx", ".plan") and not output.is_dir()
    inputs, has_begun = [*paths, *request.samples], False
    earlier = [path for path in ([output] if is_one_file else results_in(output)) if path.is_file()]
    try:
        asked = read_options(request.options, request.from_flags)
        with _client(request.server) as client, progress.display() as show, tempfile.TemporaryDirectory() as scratch:
            if is_one_file and any(output.resolve() == path.resolve() for path in paths):
                raise ModelkilnError("invalid_request", f"The result would overwrite {output}.", "Choose another name.")
            if is_one_file and output.suffix == ".plan" and main_artifact(asked) != ENGINE:
                message = f"{output} is the name of an engine, and no engine was asked for."
                raise ModelkilnError("invalid_request", message, "Add --tensorrt, or end the name in .onnx.")
            folder, has_begun = Path(scratch) if is_one_file else output, True
            result = conversion.convert(paths, folder, asked, samples=request.samples, client=client, on_progress=show)
            result = _as_one_file(result, output) if is_one_file else result
    except ModelkilnError as error:
        if is_one_file or not has_begun:
            set_aside(earlier, inputs)
        report = error.report if isinstance(error, ConversionFailed) else None
        printing.print_outcome(report if shows_decisions else None, as_json=False)
        has_log = isinstance(error, ConversionFailed) and not is_one_file and (output / LOG).exists()
        aside = [path.with_name(PREVIOUS) for path in earlier if (path.with_name(PREVIOUS) / path.name).exists()]
        moved = f"What an earlier run wrote is now in {aside[0]}." if aside else ""
        status = printing.fail(error, f"The log is {output / LOG}." if has_log else "", moved)
        return _Ending(status, report, {"status": "failed", "error": error.failure.model_dump(mode="json")})
    except OSError as error:
        printing.exit_on_file_error(error)
    printing.print_outcome(result.report if shows_decisions else None, as_json=False)
    files = {name: str(path) for name, path in result.files.items()}
    return _Ending(0, result.report, {"status": "succeeded", "path": str(result.path), "files": files})


def inspect(paths: list[Path], options: str, server: str | None) -> int:
    checked_settings()
    try:
        asked = read_options(options, {})
        with _client(server) as client, progress.display() as show, tempfile.TemporaryDirectory() as scratch:
            outcome = None if client else LocalJob(Path(scratch), show).run("inspect", named_files(paths), asked, None)
            if outcome and outcome.error:
                raise ConversionFailed(outcome.error)
            inspection = client.inspect(paths, asked) if client else outcome and outcome.inspection
    except ModelkilnError as error:
        return printing.fail(error)
    except OSError as error:
        printing.exit_on_file_error(error)
    assert inspection
    print(inspection.model_dump_json(indent=2))
    return 0


@contextlib.contextmanager
def _client(server: str | None) -> Iterator[Client | None]:
    with Client(server, os.environ.get("MODELKILN_API_KEY")) if server else contextlib.nullcontext() as client:
        yield client


def read_options(text: str, from_flags: dict[str, Any]) -> Options:
    given = Options.parse(Path(text[1:]).read_bytes() if text.startswith("@") else text)
    merged = given.as_given()
    for key, value in from_flags.items():  # `--strict` adds to `validation`, and leaves the rest of it.
        if not (key == "tensorrt" and merged.get(key)):  # Settings for the engine ask for one already.
            merged[key] = merged[key] | value if isinstance(value, dict) and key in merged else value
    return Options.parse(json.dumps(merged))


def _as_one_file(result: Conversion, output: Path) -> Conversion:
    """Move the main artifact to the file `output`. Its first state and its weights past 2 GB keep their names."""
    wants_the_model = output.suffix == ".onnx" and result.path.name == ENGINE and result.report.engine
    name = result.report.engine.built_from if wants_the_model and result.report.engine else result.path.name
    output.parent.mkdir(parents=True, exist_ok=True)
    places = {own: output.with_name(own) for own in (data_file(name), INITIAL_STATE)} | {name: output}
    places = {own: place for own, place in places.items() if own in result.files}
    others = [path.name for path in output.parent.glob("*.onnx") if path != output]
    for own, place in places.items():
        if others and own != name and place.exists() and not filecmp.cmp(result.files[own], place, shallow=False):
            printing.print_to_stderr(
                f"Warning: {place} is replaced. If it belonged to {listed(others)}, convert that again into a folder "
                "of its own."
            )
    files = {own: Path(shutil.move(result.files[own], place)) for own, place in places.items()}
    return Conversion(output, files, result.report)
