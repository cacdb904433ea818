"""Turn a module into a graph: by tracing it, by compiling it, or with torch.export."""

import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.tensors import Shapes, Tensors
from modelkiln.conversion.recognise.found import File, Kind
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel, as_tensors
from modelkiln.conversion.sources.pytorch.eager.python_reads import PythonRead, PythonReads
from modelkiln.conversion.sources.pytorch.eager.snapshot import Snapshot
from modelkiln.conversion.sources.pytorch.exported_program import ExportedProgram, to_onnx
from modelkiln.conversion.sources.pytorch.program import result_leaves
from modelkiln.conversion.sources.pytorch.torchscript import TorchScript


class _Flat(torch.nn.Module):
    """The model with tensors in order as its arguments, and a tuple of tensors as its result."""

    def __init__(self, model: EagerModel, inputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self._call, self._inputs = model.module, model.call, inputs
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = self._call(self.model, dict(zip(self._inputs, tensors, strict=True)))
        return tuple(tensor for _, tensor in result_leaves(results))


class _Watched(_Flat):
    reads: Sequence[PythonRead] = ()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with PythonReads(list(tensors)) as watch, watch.watching_keys():
            results = super().forward(*tensors)
        self.reads = watch.reads
        return results


def trace(model: EagerModel, example: Tensors) -> tuple[torch.jit.ScriptModule, Sequence[PythonRead]]:
    """The record of one call, and the values that the call took into Python."""
    watched = _Watched(model, list(example))
    with Snapshot(model.module), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(watched, tuple(as_tensors(example).values()), check_trace=False)  # type: ignore[no-untyped-call]
    return traced, watched.reads


def script(model: EagerModel) -> torch.jit.ScriptModule:
    """The module's code, compiled with all of its branches."""
    with Snapshot(model.module), warnings.catch_warnings(action="ignore"):
        compiled: torch.jit.ScriptModule = torch.jit.script(model.module)
    return compiled


def as_program(module: torch.jit.ScriptModule, inputs: Sequence[str]) -> TorchScript:
    """A copy that is ready for export. Saving it drops the example's sizes, which the exporter would bake in.

    The parameters stay out of the file, and the copy reads the module's own. Nothing writes to them.
    """
    parameters = dict(module.named_parameters(remove_duplicate=False))
    contents = {name: parameter.data for name, parameter in parameters.items()}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            for parameter in parameters.values():
                parameter.data = parameter.new_empty(0)
            module.save(path := Path(folder, "model.pt"))
        finally:
            for name, parameter in parameters.items():
                parameter.data = contents[name]
        program = TorchScript(File("The model", path, Kind.TORCHSCRIPT), inputs)
    program.share_parameters(contents)
    program.exports_quickly = isinstance(module, torch.jit._trace.TopLevelTracedModule)
    program.resolve_flags(is_eval=True)
    return program


class Captured:
    """The module as torch.export captures it, with a symbol for each free size."""

    opset = ExportedProgram.opset

    def __init__(self, model: EagerModel, example: Tensors, shapes: Shapes) -> None:
        self.inputs: list[TensorSpec] = []
        free: tuple[dict[int, Any], ...] = tuple(
            {
                axis: torch.export.Dim.DYNAMIC
                for axis, size in enumerate(shape)
                if isinstance(size, str) and own[axis] > 1
            }
            for shape, own in ((shapes[name], array.shape) for name, array in example.items())
        )
        tensors = tuple(as_tensors(example).values())
        with Snapshot(model.module), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            self._program = torch.export.export(_Flat(model, list(example)), tensors, dynamic_shapes=(free,))

    def export(self, examples: Sequence[torch.Tensor], shapes: Shapes, opset: int) -> ir.Model:
        return to_onnx(self._program, opset)
