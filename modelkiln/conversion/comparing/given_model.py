"""An ONNX file that is judged as it is, with none of our passes between it and the runtime."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.build.candidate import Candidate, OnnxFile
from modelkiln.conversion.comparing.leftover_noise import UNIFORM
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.batch_axes import BatchAxis
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.onnx_specs import input_specs, output_specs
from modelkiln.conversion.core.operators import is_random, label
from modelkiln.conversion.core.original import Original
from modelkiln.conversion.core.tensors import Shapes, Tensors
from modelkiln.conversion.core.trial import Trial
from modelkiln.conversion.passes import (
    FixInputsPass,
    InferShapesPass,
    InlinePass,
    LiftConstantsPass,
    RemoveInitializersFromInputsPass,
)
from modelkiln.conversion.passes.constant_folding import ConstantFoldingPass
from modelkiln.conversion.passes.ir_version import IR_WITH_PLAIN_INITIALIZERS
from modelkiln.conversion.passes.weight_sharing import SeparateZeroPointsPass
from modelkiln.conversion.sources.interface import Export, Exporter, Source


@dataclass(frozen=True)
class GivenModel:
    """The caller's file. `analysed` is a copy in the form that the makers of trials can read."""

    file: OnnxFile
    analysed: ir.Model

    @classmethod
    def read(cls, path: Path) -> "GivenModel":
        try:
            model = onnx_files.load(path)
            if not model.graph.outputs:
                raise ValueError("it has no output")
            analysed = model.clone()
            analysed.graph.sort()
            ir.passes.Sequential(InlinePass(), RemoveInitializersFromInputsPass(), LiftConstantsPass())(analysed)
            InferShapesPass()(analysed)
            # Our setting for int8 needs that. It only copies constants.
            is_changed = SeparateZeroPointsPass()(model).modified
            SeparateZeroPointsPass()(analysed)
            return cls(OnnxFile(model, _saved(model) if is_changed else path), analysed)
        except FileNotFoundError as error:
            message = f"{path.name} keeps its weights in {Path(error.filename).name}, which is not beside it."
            raise ModelkilnError("missing_files", message, "Put both files in one folder.") from error
        except MemoryError:
            raise
        except Exception as error:  # The file may hold anything.
            message = f"{path.name} is not a valid ONNX model: {gist(error.__cause__ or error)}"
            raise ModelkilnError(
                "corrupt_model", message, "Name the original first, and the ONNX model last."
            ) from error

    @property
    def inputs(self) -> list[TensorSpec]:
        return input_specs(self.file.model)

    @property
    def outputs(self) -> list[TensorSpec]:
        return output_specs(self.file.model)

    def with_inputs_fixed(self, values: Mapping[str, Any]) -> "GivenModel":
        """A copy that holds these inputs as constants. Its analysis then leaves out the branches that never run."""
        if not values:
            return self
        types = {spec.name: spec.dtype for spec in self.inputs}
        fix = FixInputsPass(
            {name: ir.tensor(np.array(value, types[name]), name=name) for name, value in values.items()}
        )
        model, analysed = (fix(each.clone()).model for each in (self.file.model, self.analysed))
        analysed.ir_version = max(analysed.ir_version, IR_WITH_PLAIN_INITIALIZERS)
        analysed = ir.passes.Sequential(ConstantFoldingPass(), InferShapesPass())(analysed).model
        return replace(self, file=OnnxFile(model, _saved(model)), analysed=analysed)


def _saved(model: ir.Model) -> Path:
    model.ir_version = max(model.ir_version, IR_WITH_PLAIN_INITIALIZERS)
    return onnx_files.save_draft(model)


class _AsItIs(Exporter):
    def __init__(self, model: ir.Model) -> None:
        self._model = model

    def choose_opset(self, asked: int | None) -> int:
        return self._model.opset_imports.get("", 0)

    def export(self, shapes: Shapes, opset: int, steps: Collection[str], exposed: Sequence[str] = ()) -> Export:
        return Export(self._model)


class GivenCandidate(Candidate):
    """A candidate whose file is the caller's own."""

    def __init__(self, given: GivenModel, original: Original, shapes: InputShapes) -> None:
        super().__init__(Source(original, _AsItIs(given.analysed)), shapes, 0, (), ())
        self._file, declared = given.file, {spec.name: spec.shape or [] for spec in given.inputs}
        batches = {declared[name][axis] for name, axis in shapes.batch_axes.items() if declared[name]}
        for spec in given.outputs:  # Where the original runs in slices, this says how to join their results.
            axes = (at for at, size in enumerate(spec.shape or ()) if isinstance(size, str) and size in batches)
            self.layouts[spec.name] = BatchAxis(next(axes, 0), 0)

    def random_operators(self) -> list[str]:
        """Those whose effect cannot be bounded. Dropout that keeps everything draws uniform numbers to no effect."""
        nodes = (node for node in self.literal.graph.all_nodes() if is_random(node) and node.op_type not in UNIFORM)
        return [f"{node.op_type} at {label(node)}" for node in nodes]

    def save(self, batch: int | str, trials: Sequence[Trial]) -> OnnxFile:
        return self._file

    def optimisation(self, saved: OnnxFile, runner: OnnxRunner, feed: Tensors, seconds: float) -> None:
        """Nothing was optimised."""
