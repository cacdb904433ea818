"""What a conversion or an inspection found."""

from typing import Literal

from pydantic import BaseModel, Field

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import Failure
from modelkiln.contract.options import Precision, Profile

Format = Literal["tf_checkpoint", "tf_graph", "tf_saved_model", "keras", "tflite", "onnx", "pytorch", "paddle"]
Dimension = int | str | None
SAMPLES_SOURCE = "(samples)"  # The name under which a provenance lists all of the samples together.


class TensorSpec(BaseModel):
    """The name, type and shape of an input or an output."""

    name: str
    dtype: str = Field(description="A NumPy type name, or `string`.")
    shape: list[Dimension] | None = Field(description="Sizes and symbols; null where not known.")


class StatePair(BaseModel):
    """One piece of state. Each call's `output` is the next call's `input`."""

    input: str
    output: str


class OutputCheck(BaseModel):
    """How closely one tensor matched the original's, over all trials."""

    name: str
    max_abs_error: float | None = Field(description="Over all trials; null if shapes, NaNs or strings differ.")
    tolerance_used: float | None = Field(description="The worst error as a fraction of what was allowed there.")
    passed: bool
    top1_agreement: float | None = Field(None, description="The share of examples whose best class is the original's.")
    cosine_similarity: float | None = Field(None, description="The mean over the vectors along its last axis.")
    relative_error: float | None = Field(None, description="The root-mean-square error, over its standard deviation.")


class Validation(BaseModel):
    """The result of checking a model or an engine against the original."""

    verdict: Literal["passed", "failed", "not_run"]
    reason: str | None = None
    inputs: Literal["generated", "samples"] | None = None
    trials: int = 0
    longest_sequence: int | None = Field(None, description="For a model with state: the most calls in one trial.")
    edge_trials: int = Field(0, description="Further trials, on the values and sizes at which exports go wrong.")
    edge_differences: list[str] = Field([], description="The edge trials and ties on which the two differ.")
    explained: list[str] = Field([], description="Differences that were excused, each with its cause.")
    upload_ran: bool | None = Field(
        None, description="Whether the untouched upload could be run to check the reference; null if not tried."
    )
    batch_sizes: list[int] = []
    sizes: dict[str, list[int]] = Field({}, description="The sizes tried for each free dimension except the batch.")
    outputs: list[OutputCheck] = []
    inner_tensors: list[OutputCheck] = Field([], description="Compared because the outputs alone show little.")
    reference_changes: list[str] = Field([], description="How the reference differs from the upload as it is.")


class ModelFigures(BaseModel):
    """The size and speed of a model."""

    nodes: int
    bytes: int
    latency_ms: float = Field(description="The median of a few runs in ONNX Runtime, on the worker's processor.")


class Optimisation(BaseModel):
    """The model's figures before and after it was optimised or reduced."""

    before: ModelFigures
    after: ModelFigures
    timed_shapes: dict[str, list[int]]


class KeptNode(BaseModel):
    """A node that stays in float32 in a reduced model."""

    node: str
    reason: Literal["overflow", "accuracy"]


class Reduction(BaseModel):
    """A model of reduced precision, with its own validation."""

    precision: Precision
    artifact: str
    validation: Validation
    kept_in_fp32: list[KeptNode] = []
    calibration_examples: int | None = None
    target: Literal["tensorrt", "cpu"] = "tensorrt"
    calibration: str | None = Field(
        None, description="For int8: `min_max`, `moving_average`, `percentile` or `dynamic`."
    )
    outliers_in_fp32: list[str] = Field([], description="For int8: the layers whose largest channels stay in float32.")
    share_kept_in_fp32: float | None = Field(None, description="For int8: the share of layer weights in float32.")
    fused: dict[str, int] = Field({}, description="ONNX Runtime's own operators in it, with their counts.")
    figures: Optimisation | None = Field(None, description="model.onnx's as `before`, and this model's as `after`.")


class Obstacle(BaseModel):
    """One thing in the model that an engine builder refuses."""

    node: str = Field(description="A node, or an input or output.")
    operator: str | None
    reason: str
    stops: list[str] = Field(description="The builders, with their versions, that refuse it.")


class Readiness(BaseModel):
    """A list of what would stop TensorRT from taking the model."""

    ready: bool
    tensorrt_version: str
    obstacles: list[Obstacle] = []
    notes: list[str] = []


class Engine(BaseModel):
    """A TensorRT engine. It is planned with the conversion, and the build fills in the fields from `builder` on."""

    built_from: str
    profiles: list[Profile]
    trials: list[list[int]] = Field(description="For each profile, its trials' numbers in validation.npz.")
    rounding_step: float = Field(description="Relative, where the original computes in less than float32.")
    output_steps: dict[str, float]
    trtexec: str
    builder: str | None = None
    built: bool | None = None
    build_seconds: float | None = None
    inputs: list[TensorSpec] = []
    outputs: list[TensorSpec] = []
    shape_inputs: list[str] = Field([], description="Inputs whose values decide shapes.")
    shape_outputs: list[str] = Field([], description="Outputs that TensorRT computes as shapes, on the host.")
    gpu: str | None = None
    compute_capability: str | None = None
    tensorrt_version: str | None = None
    validation: Validation | None = None
    latency_ms: float | None = Field(None, description="The median at the first profile's `opt`, with transfers.")
    gpu_latency_ms: float | None = Field(None, description="The same on the GPU's own clock, without transfers.")
    examples_per_second: float | None = None


class TritonModel(BaseModel):
    """What triton.zip holds."""

    name: str
    version: int
    artifact: str = Field(description="The artifact that it serves.")
    max_batch_size: int
    dynamic_batching: bool
    implicit_state: bool = Field(False, description="Whether Triton keeps the model's state for each sequence id.")


class Provenance(BaseModel):
    """The files and the libraries that a result was made from."""

    sources: dict[str, str] = Field(description="The SHA-256 of each file that the model was read from.")
    versions: dict[str, str]


class Findings(BaseModel):
    """What reading a model shows. It is filled in as the work goes, so a failure keeps what was learnt."""

    format: Format | None = None
    main_file: str | None = Field(None, description="The file with the model's graph or configuration.")
    library: str | None = Field(None, description="Where `format` does not say enough, such as `transformers`.")
    inputs: list[TensorSpec] = []
    outputs: list[TensorSpec] = []
    state: list[StatePair] = Field([], description="What to feed back. initial_state.npz has the first values.")
    candidate_outputs: list[str] = []
    signatures: list[str] = []
    unused_files: list[str] = Field([], description="Uploaded files that could hold a model or weights.")
    operators: dict[str, int] = Field({}, description="How often each operator or layer occurs in the upload.")
    class_labels: dict[str, list[str]] = Field({}, description="The classes' names by output, if the upload has them.")
    ran_code: bool = Field(False, description="Whether uploaded code was run.")
    decisions: list[str] = []
    warnings: list[str] = []
    edits: list[Edit] = Field([], description="Each departure from the upload, with its evidence.")

    def record(self, *edits: Edit) -> None:
        """Keep these edits, and write each as a warning if it is assumed and as a decision if not."""
        for edit in (edit for edit in edits if edit not in self.edits):
            self.edits.append(edit)
            (self.warnings if edit.status == "assumed" else self.decisions).append(edit.summary)

    def assumptions(self) -> list[str]:
        return [edit.summary for edit in self.edits if edit.status == "assumed"]

    def reference_changes(self) -> list[str]:
        return [edit.summary for edit in self.edits if edit.changes_reference]


class Inspection(Findings):
    """What reading a model shows, without converting it."""

    obstacle: Failure | None = Field(None, description="What a conversion with these options would fail with.")


class Report(Findings):
    """All that a conversion found, decided and measured."""

    opset: int | None = None
    validation: Validation = Validation(verdict="not_run", reason="The job ended before there was a model to check.")
    optimisation: Optimisation | None = None
    reduction: Reduction | None = None
    readiness: Readiness | None = None
    engine: Engine | None = None
    independent_rows: bool | None = Field(
        None, description="Whether each example of a batch gets the results that it would get alone; null if unknown."
    )
    triton: TritonModel | None = None
    provenance: Provenance | None = None
