"""What the pipeline needs from a source format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

import onnx_ir as ir
from numpy.typing import NDArray

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import Options
from modelkiln.contract.report import Dimension, Findings, TensorSpec
from modelkiln.contract.steps import StepLimits

Array = NDArray[Any]
Tensors = dict[str, Array]  # Strings are object arrays of `str`.
Shapes = Mapping[str, Sequence[int | str]]


class RunError(Exception):
    """A model refused these inputs, or failed on them."""


class RunTimeout(RunError):
    pass


class RunOutOfMemory(RunError, MemoryError):
    pass


class ExportError(ModelkilnError):
    """This export failed; one with less effort may not."""


@dataclass(frozen=True)
class Context:
    options: Options
    limits: StepLimits
    scratch: Path
    findings: Findings

    def refuse_options(self, *keys: str) -> None:
        """An option that a format cannot honour is refused, never ignored."""
        for key in keys:
            if getattr(self.options, key):
                message = f"`{key}` does not apply to this model, whose format is {self.findings.format}."
                raise ModelkilnError("invalid_options", message, f"Leave `{key}` out.")


class Effort(Enum):
    """How far an export may depart from the original's own operators."""

    OPTIMISED = auto()
    FUSED = auto()  # Patterns such as an LSTM's loop become one operator, but the graph is not optimised.
    LITERAL = auto()


@dataclass(frozen=True)
class Export:
    model: ir.Model
    unoptimised: ir.Model | None = None  # Where the exporter has optimised it already: what it was before.

    def finished_with(self, finish: Callable[[ir.Model], ir.Model]) -> "Export":
        return Export(finish(self.model), self.unoptimised and finish(self.unoptimised))


@dataclass(frozen=True)
class Intermediate:
    name: str
    decides: bool = False  # It feeds a ranking or a threshold, where a tie may fall either way.


@dataclass
class Traits:
    """What validation has to know about the original."""

    random_operators: list[str] = field(default_factory=list)
    resolution: float = 0  # Its relative rounding step, if it computes in less than float32.
    output_steps: dict[str, float] = field(default_factory=dict)  # For quantised outputs.
    beneath: dict[str, list[Intermediate]] = field(default_factory=dict)  # By output, in the order computed.
    reference_changes: list[str] = field(default_factory=list)
    runs_beside_its_export: bool = False  # `run` may be called in one thread while `export` works in another.
    cannot_run: str | None = None  # Why the original cannot be run here.
    batch_axes: dict[str, int] = field(default_factory=dict)  # For inputs whose batch is not their first axis.
    saved_shapes: dict[str, list[Dimension]] = field(default_factory=dict)  # For inputs that were relaxed.
    # Set if it computes in eight bits: its integer inputs that count steps.
    quantised_inputs: set[str] | None = None


class Source(Protocol):
    inputs: list[TensorSpec]  # As the original takes them.
    outputs: list[TensorSpec]
    traits: Traits
    efforts: Sequence[Effort]  # Those that give different exports, most ambitious first.

    def choose_opset(self, asked: int | None) -> int:
        """The opset to export at. Raises `unsupported_op` if there is none."""

    def export(self, shapes: Shapes, opset: int, effort: Effort, exposed: Sequence[str] = ()) -> Export:
        """The model, for inputs of these shapes; a batch may still be baked in. Raises `ExportError`.

        Exposed inner tensors follow the outputs, named by `probe_name`.
        """

    def run(self, feed: Tensors) -> Tensors:
        """Run the original in its own framework. Raises `RunError`."""

    def run_inner(self, feed: Tensors, names: Sequence[str], forced: Tensors) -> Tensors:
        """The original's inner tensors or outputs, with some inner tensors forced to given values."""

    def inner_tensors(self) -> Mapping[str, str]:
        """Every tensor that can be exposed, in the order computed, with the operator that makes it."""

    def frozen_graph(self) -> bytes | None:
        """The content of `frozen.pb`, for formats that have one."""


def probe_name(inner_tensor: str) -> str:
    return f"modelkiln.probe/{inner_tensor}"
