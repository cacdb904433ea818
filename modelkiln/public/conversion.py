"""`modelkiln.convert`, which runs one conversion on this machine or through a service."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.contract.errors import Failure, ModelkilnError
from modelkiln.contract.options import Options
from modelkiln.contract.report import Report
from modelkiln.contract.steps import MODELS, PREPROCESSING_FILES, REPORT, Outcome, main_artifact
from modelkiln.public import live
from modelkiln.public.client import Client
from modelkiln.public.earlier_results import PREVIOUS, holds_another_model, results_in, set_aside, unverified
from modelkiln.public.errors import ConversionFailed
from modelkiln.public.local import LocalJob
from modelkiln.public.request import OnProgress, OptionsLike, PathLike, Paths, as_list, as_options, named_files


@dataclass(frozen=True)
class Conversion:
    """The result of `convert`: the files that it wrote, and the report."""

    path: Path  # The engine if one was asked for, else the reduced model, else model.onnx.
    files: dict[str, Path]  # Every artifact, by name.
    report: Report


def convert(
    model: Paths | Any,
    output: PathLike = ".",
    options: OptionsLike = None,
    *,
    samples: Paths | Any | None = None,
    client: Client | None = None,
    on_progress: OnProgress = lambda _stage, _fraction: None,
) -> Conversion:
    """Convert a model, and write the artifacts into the folder `output`. With a `client`, its service does the work.

    `model` is a file, a folder, a list of them, `hf:OWNER/NAME`, or a live `torch.nn.Module` or Keras model. `samples`
    is a file, a folder or a list of them; or arrays or tensors: one, a tuple or a dictionary.

    Raises `ConversionFailed`. The artifacts that were made are written all the same, and a model that was not shown
    to be right is named `….unverified.onnx`. An earlier run's results go into the subfolder `previous`.
    """
    folder = Path(output)
    if not (live.is_live(model) or isinstance(model, str | os.PathLike)):
        model = list(model)
    inputs = [path for given in (model, samples) if live.are_paths(given) for path in as_list(given)]
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as scratch:
        has_succeeded, is_ours = False, any((place / REPORT).exists() for place in (folder, folder / PREVIOUS))
        try:
            with live.as_files(model, samples, as_options(options)) as (paths, sample_paths, asked):
                files = _files_apart_from_the_result(paths, folder)
                if client:
                    outcome, made = _convert_remotely(client, paths, asked, sample_paths, Path(scratch), on_progress)
                else:
                    job = LocalJob(Path(scratch), on_progress)
                    outcome, made = job.run("convert", files, asked, sample_paths), job.artifacts
            has_succeeded = not outcome.error
        finally:
            if not has_succeeded:
                set_aside(results_in(folder), inputs)
        if outcome.report and holds_another_model(folder, outcome.report):
            set_aside([path for path in results_in(folder) if path.name not in made], inputs)
        written = _write_artifacts(made, outcome, folder, files, replaces_configuration=is_ours)
    if outcome.error:
        raise ConversionFailed(outcome.error, outcome.report)
    assert outcome.report
    return Conversion(written[main_artifact(asked)], written, outcome.report)


def _files_apart_from_the_result(model: Paths, folder: Path) -> dict[str, Path]:
    files = named_files(model)
    if overwritten := {path.resolve() for path in files.values()} & {(folder / name).resolve() for name in MODELS}:
        raise ModelkilnError(
            "invalid_request", f"The result would overwrite {overwritten.pop()}.", "Choose another folder."
        )
    return files


def _convert_remotely(
    client: Client, model: Paths, options: Options, samples: Paths, scratch: Path, on_progress: OnProgress
) -> tuple[Outcome, dict[str, Path]]:
    on_progress("upload", None)
    job = client.wait(client.submit(model, options, samples), on_progress=on_progress)
    on_progress("download", None)
    made = {path.name: path for path in (client.download(job, artifact.name, scratch) for artifact in job.artifacts)}
    cancelled = Failure(code="conflict", message=f"Job {job.id} was cancelled.", hint="Submit the model again.")
    return Outcome(report=job.report, error=cancelled if job.status == "cancelled" else job.error), made


def _write_artifacts(
    made: Mapping[str, Path], outcome: Outcome, folder: Path, keep: Mapping[str, Path], *, replaces_configuration: bool
) -> dict[str, Path]:
    """Move the artifacts into the folder, and mark the name of a model that was not shown to be right.

    A script that ignores a failure must not find a bad model under the usual name.
    """
    folder.mkdir(parents=True, exist_ok=True)
    report, inputs = outcome.report, {path.resolve() for path in keep.values()}
    verdicts = {MODELS[0]: report.validation.verdict} if report else {}
    verdicts |= {report.reduction.artifact: report.reduction.validation.verdict} if report and report.reduction else {}
    doubtful = {name for name in MODELS if outcome.error and verdicts.get(name) != "passed"}
    written = {}
    for name, path in made.items():
        target = folder / (unverified(name) if name in doubtful else name)
        if target.resolve() not in inputs:  # An uploaded frozen.pb stays as it is.
            if name in PREPROCESSING_FILES and target.exists() and not replaces_configuration:
                # It may be anybody's config.json.
                target = folder / f"model.{name}"
            written[name] = Path(shutil.move(path, target))
    return written
