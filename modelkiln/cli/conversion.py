"""The work of the commands `modelkiln convert` and `modelkiln inspect`."""

import contextlib
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelkiln.cli import progress
from modelkiln.cli.processes import checked_settings
from modelkiln.cli.tf2onnx_flags import Tf2onnxFlags
from modelkiln.contract.errors import Failure, ModelkilnError
from modelkiln.contract.options import Options
from modelkiln.contract.report import Report
from modelkiln.contract.steps import ENGINE, INITIAL_STATE, LOG, data_file
from modelkiln.public import conversion
from modelkiln.public.client import Client
from modelkiln.public.conversion import Conversion
from modelkiln.public.errors import ConversionFailed, ServiceUnreachable
from modelkiln.public.local import LocalJob
from modelkiln.public.request import named_files

_BAD_MODEL, _NO_SERVICE = 1, 3
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def convert(
    paths: list[Path],
    flags: Tf2onnxFlags,
    output: Path,
    options: str,
    samples: Path | None,
    server: str | None,
    *,
    as_json: bool,
) -> int:
    checked_settings()
    is_one_file = output.suffix in (".onnx", ".plan") and not output.is_dir()
    paths = [*paths, *flags.paths()]
    try:
        asked = _read_options(options, flags.options)
        with _client(server) as client, progress.display() as show, tempfile.TemporaryDirectory() as scratch:
            if is_one_file and any(output.resolve() == path.resolve() for path in paths):
                raise ModelkilnError("invalid_request", f"The result would overwrite {output}.", "Choose another name.")
            folder = Path(scratch) if is_one_file else output
            result = conversion.convert(paths, folder, asked, samples=samples, client=client, on_progress=show)
            result = _as_one_file(result, output) if is_one_file else result
    except ModelkilnError as error:
        report = error.report if isinstance(error, ConversionFailed) else None
        _print_outcome(report, as_json=as_json, status="failed", error=error.failure.model_dump(mode="json"))
        has_log = isinstance(error, ConversionFailed) and not is_one_file and (output / LOG).exists()
        return _fail(error, f"The log is {output / LOG}." if has_log else "")
    except OSError as error:
        sys.exit(f"A file cannot be read or written: {error}")
    _print_outcome(
        result.report,
        as_json=as_json,
        status="succeeded",
        path=str(result.path),
        files={name: str(path) for name, path in result.files.items()},
    )
    if not as_json:
        print(f"{result.path}: validation {result.report.validation.verdict}")
    return 0


def inspect(paths: list[Path], options: str, server: str | None) -> int:
    checked_settings()
    try:
        asked = _read_options(options, {})
        with _client(server) as client, progress.display() as show, tempfile.TemporaryDirectory() as scratch:
            outcome = None if client else LocalJob(Path(scratch), show).run("inspect", named_files(paths), asked, None)
            if outcome and outcome.error:
                raise ConversionFailed(outcome.error)
            inspection = client.inspect(paths, asked) if client else outcome and outcome.inspection
    except ModelkilnError as error:
        return _fail(error)
    assert inspection
    print(inspection.model_dump_json(indent=2))
    return 0


@contextlib.contextmanager
def _client(server: str | None) -> Iterator[Client | None]:
    with Client(server, os.environ.get("MODELKILN_API_KEY")) if server else contextlib.nullcontext() as client:
        yield client


def _read_options(text: str, from_flags: dict[str, Any]) -> Options:
    given = Options.parse(Path(text[1:]).read_bytes() if text.startswith("@") else text)
    return Options.parse(json.dumps(given.as_given() | from_flags))


def _as_one_file(result: Conversion, output: Path) -> Conversion:
    """Move the main artifact to the file `output`. Its first state and its weights past 2 GB keep their names."""
    wants_the_model = output.suffix == ".onnx" and result.path.name == ENGINE and result.report.engine
    name = result.report.engine.built_from if wants_the_model and result.report.engine else result.path.name
    output.parent.mkdir(parents=True, exist_ok=True)
    places = {own: output.with_name(own) for own in (data_file(name), INITIAL_STATE)} | {name: output}
    files = {
        name: Path(shutil.move(result.files[name], place)) for name, place in places.items() if name in result.files
    }
    return Conversion(output, files, result.report)


def _print_outcome(report: Report | None, *, as_json: bool, **outcome: Any) -> None:
    if as_json:
        print(json.dumps({"error": None, **outcome, "report": report and report.model_dump(mode="json")}, indent=2))
    elif report:
        _print_to_stderr(*report.decisions, *(f"Warning: {warning}" for warning in report.warnings))


def _fail(error: ModelkilnError, *more: str) -> int:
    _print_to_stderr(*_failure_lines(error.failure), *filter(None, more))
    return _NO_SERVICE if isinstance(error, ServiceUnreachable) or error.failure.code == "unauthorized" else _BAD_MODEL


def _failure_lines(failure: Failure) -> list[str]:
    suggestions = (json.dumps(entry) for entry in failure.details.get("suggested_options", []))
    return [
        f"{failure.code}: {failure.message}",
        failure.hint,
        *(f"  --options {shlex.quote(entry)}" for entry in suggestions),
    ]


def _print_to_stderr(*lines: str) -> None:
    """Print lines with their control characters masked. Names from a model must not steer the terminal."""
    for line in lines:
        print(_CONTROL_CHARACTERS.sub("?", line), file=sys.stderr)
