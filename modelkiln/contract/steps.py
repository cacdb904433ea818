"""The protocol between a conversion process and whoever starts it.

The parent asks a launcher for a process with a `Launch`, fills its `Workspace`, and writes one `StepRequest` line
to it. The process answers with `StageStarted` lines and one final `Outcome` line. It is killed when the parent closes
the pipe that it gave the launcher for that purpose, or dies.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, Field, TypeAdapter

from modelkiln.contract.errors import Failure
from modelkiln.contract.filenames import relative_path
from modelkiln.contract.gpus import Gpu
from modelkiln.contract.options import Options, Precision
from modelkiln.contract.report import Inspection, Report

Step = Literal["inspect", "convert", "engine"]
Stage = Literal["recognise", "load", "export", "optimise", "validate", "reduce", "profile", "build", "verify"]

MODEL = "model.onnx"
ENGINE = "model.plan"
TRITON = "triton.zip"
FROZEN_GRAPH = "frozen.pb"
ORIGINAL_GRAPH = "original_graph.pb"
TRIALS = "validation.npz"
INITIAL_STATE = "initial_state.npz"
FAILING_INPUT = "failing_input.npz"  # Only a comparison writes it, and no service runs those.
REPORT = "report.json"
LOG = "job.log"
TIMING_CACHE = "timing.cache"
# The files of a Hugging Face folder that turn text, pictures or sound into the model's inputs.
PREPROCESSING_FILES = (
    *("config.json", "preprocessor_config.json", "processor_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.txt", "vocab.json", "merges.txt", "bpe.codes"),
    *("spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model", "tokenizer.model"),
    *("normalizer.json", "chat_template.jinja"),
)
METADATA_PREFIX = "modelkiln."  # Of the keys that we add to an ONNX model's metadata.
_LANDLOCK_WITH_SIGNALS = 6  # Linux 6.12.


def reduced_model(precision: Precision) -> str:
    return f"model.{precision}.onnx"


def data_file(model: str) -> str:
    """The file beside an ONNX model that holds its weights, once they pass 2 GB."""
    return f"{model}.data"


MODELS = (MODEL, *map(reduced_model, get_args(Precision)))
_MADE_BY_THE_CHILD = (
    *(name for model in MODELS for name in (model, data_file(model))),
    ENGINE,
    TRITON,
    FROZEN_GRAPH,
    ORIGINAL_GRAPH,
    TRIALS,
    INITIAL_STATE,
    *PREPROCESSING_FILES,
)
ARTIFACT_NAMES = (*_MADE_BY_THE_CHILD, REPORT, LOG)


def main_artifact(options: Options) -> str:
    """The name of the main result for these options: the engine, the reduced model or model.onnx."""
    if options.engine and not options.engine.check:
        return ENGINE
    return MODEL if options.precision == "fp32" and not options.is_for_a_cpu else reduced_model(options.precision)


@dataclass(frozen=True)
class Workspace:
    """The folder that one step works in. The child can write only to `scratch` and `output`."""

    root: Path

    @property
    def upload(self) -> Path:
        """The folder of the step's input files. For the `engine` step, those are the conversion's artifacts."""
        return self.root / "upload"

    @property
    def samples(self) -> Path:
        """The folder of the caller's samples. It exists only if there are any."""
        return self.root / "samples"

    def sample(self, number: int, name: str) -> Path:
        """The place of one file of samples. Its number keeps their order, and keeps those of one name apart."""
        return self.samples / f"{number:06}" / relative_path(name)

    @property
    def scratch(self) -> Path:
        return self.root / "scratch"

    @property
    def output(self) -> Path:
        return self.root / "output"

    @property
    def hosts(self) -> Path:
        """Where each process that runs uploaded code has the one folder that it can write to."""
        return self.root / "hosts"

    @property
    def log(self) -> Path:
        return self.root / LOG

    @property
    def report(self) -> Path:
        return self.root / REPORT

    def create(self) -> None:
        for folder in (self.upload, self.scratch, self.output):
            folder.mkdir(parents=True, exist_ok=True)

    def result(self, name: str) -> Path | None:
        """A regular file that the child wrote, or None.

        A link is ignored, since it could lead anywhere that the parent can read.
        """
        path = self.output / name
        return path if not path.is_symlink() and path.is_file() else None

    def artifacts(self) -> list[Path]:
        ours = [path for path in (self.report, self.log) if path.exists()]
        return [*filter(None, map(self.result, _MADE_BY_THE_CHILD)), *ours]


class StepLimits(BaseModel):
    """The limits on files, time and memory that a conversion process works under."""

    max_unpacked_bytes: int = 20 * 2**30
    max_files: int = 10_000
    trial_seconds: float = 60
    job_memory_bytes: int | None = None  # None is the default for a job that has the machine to itself.
    max_file_bytes: int = 50 * 2**30


class Confinement(BaseModel):
    """The sandbox features that a machine's kernel offers."""

    landlock_abi: int | None = Field(None, description="With it, a job reaches only its own folder and the libraries.")
    seccomp: bool = Field(False, description="With it, a job has no network.")

    @property
    def is_complete(self) -> bool:
        return bool(self.landlock_abi and self.seccomp)

    @property
    def holds_code(self) -> bool:
        """Whether uploaded code may run in it. Under an older Landlock, that code could kill the worker."""
        return self.is_complete and (self.landlock_abi or 0) >= _LANDLOCK_WITH_SIGNALS


class Launch(BaseModel):
    """The message that sets up a new conversion process: its folder, its limits and what it may reach."""

    root: Path
    limits: StepLimits
    readable: list[Path] = []  # Where links in the upload lead.
    gpu: Gpu | None = None
    may_run_code: bool = False  # Whether the option `code` is honoured.
    rehearse: bool = False  # It first converts a model of its own, and sends that `Outcome`.


class StepRequest(BaseModel):
    """The message that tells a conversion process which step to run, and with which options."""

    step: Step | Literal["compare"]
    options: Options = Options()
    limits: StepLimits = StepLimits()
    # For the `engine` step.
    report: Report | None = None
    gpu: Gpu | None = None
    candidate: Path | None = None  # For `compare`: the ONNX model that is to be checked against the upload.


class StageStarted(BaseModel):
    """The event that a conversion process sends as it enters a stage, and again as the stage makes progress."""

    event: Literal["stage"] = "stage"
    stage: Stage
    progress: float | None = Field(None, ge=0, le=1)


class Outcome(BaseModel):
    """The last event of a step, with its report or inspection, and its failure if it had one."""

    event: Literal["outcome"] = "outcome"
    report: Report | None = None
    inspection: Inspection | None = None
    error: Failure | None = None
    # The step goes on to improve a provisional outcome, which stands if the process then dies or takes too long.
    is_provisional: bool = False

    @property
    def failure(self) -> Failure | None:
        """What ended the step, or what an inspection found in the way of a conversion."""
        return self.error or (self.inspection.obstacle if self.inspection else None)


EVENT: TypeAdapter[StageStarted | Outcome] = TypeAdapter(
    Annotated[StageStarted | Outcome, Field(discriminator="event")]
)
