"""What the pipeline needs from a source format: an original and an exporter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from modelkiln.contract.edits import Edit
from modelkiln.contract.options import Options
from modelkiln.contract.report import Findings
from modelkiln.contract.steps import StepLimits
from modelkiln.conversion.core.original import Original
from modelkiln.conversion.core.size_branch import SizeBranch
from modelkiln.conversion.core.tensors import Shapes
from modelkiln.conversion.recognise.found import File


@dataclass(frozen=True)
class Context:
    """What a format's `load` works with, besides the files. It records each edit that it makes in `findings`."""

    options: Options
    limits: StepLimits
    scratch: Path
    findings: Findings
    samples: Sequence[Path] = ()  # The caller's files of arrays, for a format that does not say what its inputs are.


@dataclass(frozen=True)
class Export:
    """An exported model."""

    model: ir.Model
    unoptimised: ir.Model | None = None  # Where the exporter has optimised it already: what it was before.
    edits: Sequence[Edit] = ()  # Those that hold for this export alone.
    branches: Sequence[SizeBranch] = ()

    def finished_with(self, finish: Callable[[ir.Model], ir.Model]) -> "Export":
        return replace(self, model=finish(self.model), unoptimised=self.unoptimised and finish(self.unoptimised))


class Exporter(ABC):
    """A maker of ONNX models for one upload. It works on a copy of its own, and never runs the model as a reference."""

    # The names of its optional steps. A wrong model is tried without the optimisations first, then without any.
    optimisations: Sequence[str] = ()
    fusions: Sequence[str] = ()  # These replace a pattern such as an LSTM's loop, and stay when `optimize` is off.

    @abstractmethod
    def choose_opset(self, asked: int | None) -> int:
        """The opset to export at. Raises `unsupported_op` if there is none."""

    @abstractmethod
    def export(self, shapes: Shapes, opset: int, steps: Collection[str], exposed: Sequence[str] = ()) -> Export:
        """Export with the optional `steps`, for inputs of these shapes. Raises `ExportError`.

        The model has the names of the original's signature, and may still have its batch size baked in. Its state
        follows the other inputs and outputs, in the signature's order, and has its shapes in `shapes` too. The
        `exposed` intermediate tensors come last, named by `probe_name`.
        """

    def can_expose(self, intermediate: str) -> bool:
        """Whether one of the original's intermediate tensors is still there to be exposed."""
        return True

    def frozen_graph(self) -> bytes | None:
        """The content of `frozen.pb`, for formats that have one."""
        return None


@dataclass(frozen=True)
class Source:
    """A loaded upload. Its halves share the files and nothing that either changes, so the check sees a fault."""

    original: Original
    exporter: Exporter
    companions: Mapping[str, File] = field(default_factory=dict)  # Uploaded files to deliver, by artifact name.
