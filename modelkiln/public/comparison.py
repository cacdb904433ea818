"""`modelkiln.compare`, which checks an ONNX model that was made elsewhere against its original."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.report import Report
from modelkiln.contract.steps import FAILING_INPUT
from modelkiln.public import live
from modelkiln.public.errors import ConversionFailed
from modelkiln.public.local import LocalJob
from modelkiln.public.request import OnProgress, OptionsLike, PathLike, Paths, as_options, named_files


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. `report.validation` has each output's error, and the reason for a failure."""

    passed: bool
    report: Report
    failing_input: Path | None  # The candidate's inputs in the trial that it failed, or that a warning is about.


def compare(
    original: Paths | Any,
    candidate: PathLike,
    options: OptionsLike = None,
    *,
    samples: Paths | Any | None = None,
    output: PathLike = ".",
    on_progress: OnProgress = lambda _stage, _fraction: None,
) -> Comparison:
    """Give the ONNX file `candidate` the trials and the verdict that a conversion of `original` would get.

    `original` and `samples` are what `convert` takes. An input on which the two differ is written into the folder
    `output`. Raises `ConversionFailed` if there is no verdict, as when their inputs cannot be paired.
    """
    candidate, saved = Path(candidate), Path(output, FAILING_INPUT)
    if not candidate.is_file():
        raise ModelkilnError(
            "missing_files", f"{candidate} is not a file.", "Give the original's path first, then the ONNX file's."
        )
    with (
        live.as_files(original, samples, as_options(options)) as (paths, sample_paths, asked),
        tempfile.TemporaryDirectory(prefix="modelkiln-") as scratch,
    ):
        # A folder often holds a conversion beside the model that it was made from.
        files = {name: path for name, path in named_files(paths).items() if not path.samefile(candidate)}
        if not files:
            raise ModelkilnError(
                "invalid_request",
                f"{candidate} is named twice.",
                "Give the original's path first, then the ONNX file's.",
            )
        job = LocalJob(Path(scratch), on_progress)
        outcome = job.compare(files, candidate, asked, sample_paths)
        if made := job.artifacts.get(FAILING_INPUT):
            saved.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(made, saved)
        elif saved.resolve() not in map(Path.resolve, sample_paths):
            saved.unlink(missing_ok=True)  # An earlier run's would be taken for this one's.
    report = outcome.report
    if outcome.error and not (report and report.validation.verdict == "failed"):
        raise ConversionFailed(outcome.error, report)
    assert report
    return Comparison(not outcome.error, report, saved if made else None)
