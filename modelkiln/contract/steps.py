"""The protocol between a conversion process and whoever starts it.

The parent fills a `Workspace` and writes one `StepRequest` line to the child's standard input, which it then
holds open: the child exits when it closes. The child answers with `StageStarted` lines and one `Outcome` line.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from modelkiln.contract.errors import Failure
from modelkiln.contract.options import Options
from modelkiln.contract.report import Inspection, Report

Step = Literal["inspect", "convert"]
Stage = Literal["recognise", "load", "export", "optimise", "validate"]

MODEL = "model.onnx"
FROZEN_GRAPH = "frozen.pb"
TRIALS = "validation.npz"
REPORT = "report.json"
LOG = "job.log"
METADATA_PREFIX = "modelkiln."  # Of the keys that we add to an ONNX model's metadata.


def data_file(model: str) -> str:
    """The file beside an ONNX model that holds its weights, once they pass 2 GB."""
    return f"{model}.data"


ARTIFACT_NAMES = (MODEL, data_file(MODEL), FROZEN_GRAPH, TRIALS, REPORT, LOG)


@dataclass(frozen=True)
class Workspace:
    """The folder that one step works in."""

    root: Path

    @property
    def upload(self) -> Path:
        return self.root / "upload"

    @property
    def samples(self) -> Path:
        return self.root / "samples.npz"

    @property
    def scratch(self) -> Path:
        return self.root / "scratch"

    @property
    def output(self) -> Path:
        return self.root / "output"

    def create(self) -> None:
        for folder in (self.upload, self.scratch, self.output):
            folder.mkdir(parents=True, exist_ok=True)

    def artifacts(self) -> list[Path]:
        paths = (self.output / name for name in ARTIFACT_NAMES)
        return [path for path in paths if path.is_file() and not path.is_symlink()]


class StepLimits(BaseModel):
    max_unpacked_bytes: int = 20 * 2**30
    max_files: int = 10_000
    trial_seconds: float = 60
    job_memory_bytes: int | None = None  # None is three quarters of the machine's.


class StepRequest(BaseModel):
    step: Step
    options: Options = Options()
    limits: StepLimits = StepLimits()


class StageStarted(BaseModel):
    event: Literal["stage"] = "stage"
    stage: Stage


class Outcome(BaseModel):
    event: Literal["outcome"] = "outcome"
    report: Report | None = None
    inspection: Inspection | None = None
    error: Failure | None = None


EVENT: TypeAdapter[StageStarted | Outcome] = TypeAdapter(
    Annotated[StageStarted | Outcome, Field(discriminator="event")]
)
