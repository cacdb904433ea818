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
from modelkiln.public.errors import ConversionFailed
from modelkiln.public.local import LocalJob
from modelkiln.public.request import OnProgress, OptionsLike, PathLike, Paths, as_options, named_files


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
    samples: PathLike | Any | None = None,
    client: Client | None = None,
    on_progress: OnProgress = lambda _stage, _fraction: None,
) -> Conversion:
    """Convert a model, and write the artifacts into the folder `output`. With a `client`, its service does the work.

    `model` is a file, a folder, a list of them, `hf:OWNER/NAME`, or a live `torch.nn.Module` or Keras model. `samples`
    is an `.npz` file, or arrays or tensors: one, a tuple or a dictionary.

    Raises `ConversionFailed`. The artifacts that were made are written all the same, and a model that was not shown
    to be right is named `….unverified.onnx`.
    """
    options = as_options(options)
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as copies:
        is_a_dictionary = isinstance(samples, Mapping)
        if samples is not None and not isinstance(samples, str | os.PathLike):
            samples = live.save_samples(samples, model, Path(copies, "samples.npz"))
        if samples and not Path(samples).is_file():
            raise ModelkilnError("missing_files", f"{samples} does not exist.", "Check the path of the samples.")
        samples = Path(samples) if samples else None
        if live.is_live(model):
            model, options = live.save_model(model, samples, is_a_dictionary, options, Path(copies, "model"))
        return _convert_files(model, Path(output), options, samples, client, on_progress)


def _convert_files(
    model: Paths, folder: Path, options: Options, samples: Path | None, client: Client | None, on_progress: OnProgress
) -> Conversion:
    files = named_files(model)
    if overwritten := {path.resolve() for path in files.values()} & {(folder / name).resolve() for name in MODELS}:
        raise ModelkilnError(
            "invalid_request", f"The result would overwrite {overwritten.pop()}.", "Choose another folder."
        )
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as scratch:
        if client:
            outcome, made = _convert_remotely(client, model, options, samples, Path(scratch), on_progress)
        else:
            job = LocalJob(Path(scratch), on_progress)
            outcome, made = job.run("convert", files, options, samples), job.artifacts
        written = _write_artifacts(made, outcome, folder, keep=files)
    if outcome.error:
        raise ConversionFailed(outcome.error, outcome.report)
    assert outcome.report
    return Conversion(written[main_artifact(options)], written, outcome.report)


def _convert_remotely(
    client: Client, model: Paths, options: Options, samples: PathLike | None, scratch: Path, on_progress: OnProgress
) -> tuple[Outcome, dict[str, Path]]:
    on_progress("upload", None)
    job = client.wait(client.submit(model, options, samples), on_progress=on_progress)
    on_progress("download", None)
    made = {path.name: path for path in (client.download(job, artifact.name, scratch) for artifact in job.artifacts)}
    cancelled = Failure(code="conflict", message=f"Job {job.id} was cancelled.", hint="Submit the model again.")
    return Outcome(report=job.report, error=cancelled if job.status == "cancelled" else job.error), made


def _write_artifacts(
    made: Mapping[str, Path], outcome: Outcome, folder: Path, keep: Mapping[str, Path]
) -> dict[str, Path]:
    """Move the artifacts into the folder, and mark the name of a model that was not shown to be right.

    A script that ignores a failure must not find a bad model under the usual name.
    """
    folder.mkdir(parents=True, exist_ok=True)
    report, inputs = outcome.report, {path.resolve() for path in keep.values()}
    verdicts = {MODELS[0]: report.validation.verdict} if report else {}
    verdicts |= {report.reduction.artifact: report.reduction.validation.verdict} if report and report.reduction else {}
    doubtful = {name for name in MODELS if outcome.error and verdicts.get(name) != "passed"}
    written, is_ours = {}, (folder / REPORT).exists()
    for name, path in made.items():
        target = folder / (name.replace(".onnx", ".unverified.onnx") if name in doubtful else name)
        if target.resolve() not in inputs:  # An uploaded frozen.pb stays as it is.
            if name in PREPROCESSING_FILES and target.exists() and not is_ours:  # It may be anybody's config.json.
                target = folder / f"model.{name}"
            written[name] = Path(shutil.move(path, target))
    return written
