"""Keep what an earlier run left in a folder from being taken for the result of a later one."""

import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from pydantic import ValidationError

from modelkiln.contract.report import SAMPLES_SOURCE, Report
from modelkiln.contract.steps import ARTIFACT_NAMES, ENGINE, MODELS, PREPROCESSING_FILES, REPORT, data_file

PREVIOUS = "previous"


def unverified(name: str) -> str:
    """The name of a model that was not shown to be right."""
    return name.replace(".onnx", ".unverified.onnx")


def results_in(folder: Path) -> list[Path]:
    """The files that a run has written there. Without a report beside them, any but a model may be somebody else's."""
    names = [*MODELS, *map(unverified, MODELS), *map(data_file, MODELS), ENGINE]
    if (folder / REPORT).is_file():
        names += [name for name in ARTIFACT_NAMES if name not in (*names, *PREPROCESSING_FILES)]
    return [folder / name for name in names]


def holds_another_model(folder: Path, report: Report) -> bool:
    """Whether the results there were made from other files than this report's, whatever the samples were."""
    try:
        earlier = Report.model_validate_json((folder / REPORT).read_bytes())
    except (OSError, ValidationError):
        return False
    return _model_digests(earlier) != _model_digests(report)


def _model_digests(report: Report) -> set[str]:
    sources = report.provenance.sources if report.provenance else {}
    return {digest for name, digest in sources.items() if name != SAMPLES_SOURCE}


def set_aside(paths: Iterable[Path], inputs: Collection[Path]) -> None:
    """Move these files into the folder `previous` beside them, but for any that is an input or lies in one."""
    kept = [path.resolve() for path in inputs]
    for path in paths:
        if path.is_file() and not any(path.resolve().is_relative_to(each) for each in kept):
            path.with_name(PREVIOUS).mkdir(exist_ok=True)
            shutil.move(path, path.with_name(PREVIOUS) / path.name)
