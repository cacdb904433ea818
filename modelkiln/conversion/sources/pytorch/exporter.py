"""Export a PyTorch program with PyTorch's own exporters."""

import logging
import re
import traceback
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.options import DEFAULT_OPSET
from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Shapes
from modelkiln.conversion.passes import ChangeOpsetPass, RenameIoPass
from modelkiln.conversion.sources.interface import Context, Export, Exporter
from modelkiln.conversion.sources.leftovers import refuse_leftovers
from modelkiln.conversion.sources.pytorch.eight_bit_storage import choose_storage
from modelkiln.conversion.sources.pytorch.program import Exportable

_REPLACE_IT = "Replace that operator in the model's code and save it again."
_NEEDED_OPSET = re.compile(r"(?:needs? opset|was added in version) (\d+)")
_PYTHON_CLASS = re.compile(r"Unknown type __torch__\.(\S+) .*handling model params")
_UNSUPPORTED = re.compile(r"operator '?(\w+::\w+)|(?:found for <OpOverload\(op='|target=torch\.ops\.)(\w+\.\w+)")

_log = logging.getLogger(__name__)


class TorchExporter(Exporter):
    """An exporter with a program of its own, which it traces on inputs like `examples`."""

    def __init__(
        self,
        program: Exportable,
        signature: Signature,
        result_names: Sequence[str],
        examples: Sequence[torch.Tensor],
        context: Context,
    ) -> None:
        self._program, self._signature, self._result_names = program, signature, result_names
        self._examples, self._context = examples, context
        self._exports: dict[str, ir.Model] = {}

    def choose_opset(self, asked: int | None) -> int:
        return asked or max(DEFAULT_OPSET, self._program.opset)

    def export(self, shapes: Shapes, opset: int, steps: Collection[str], exposed: Sequence[str] = ()) -> Export:
        key = repr((shapes, opset))
        if key not in self._exports:
            self._exports[key] = self._export(shapes, opset)
        return Export(self._exports[key].clone())

    def _export(self, shapes: Shapes, opset: int) -> ir.Model:
        # The exporter runs the examples, and bakes in the sizes that are not free.
        examples = [_resized(example, shape) for shape, example in zip(shapes.values(), self._examples, strict=True)]
        try:
            model = self._program.export(examples, shapes, max(opset, self._program.opset))
        except ModelkilnError:
            raise
        except Exception as error:  # The exporters raise whatever they trip over.
            raise exporter_refusal(error) from error
        refuse_leftovers(model, _REPLACE_IT)
        choose_storage(model, self._context)
        own_names = {spec.name for spec in self._program.inputs} | set(shapes)
        if len(model.graph.inputs) < len(shapes):  # The exporter drops inputs that the model ignores.
            kept = {value.name: value for value in model.graph.inputs if value.name in own_names}
            model.graph.inputs[:] = [
                kept.get(spec.name) or ir.val(spec.name, ir.DataType.from_numpy(np.dtype(spec.dtype)))
                for spec in self._signature.inputs
            ]
        if len(model.graph.outputs) != len(self._result_names):
            raise ExportError(
                "unsupported_op",
                "The model returns a list, or values that are not tensors.",
                "Return a tuple or a dictionary of tensors.",
            )
        RenameIoPass(list(shapes), self._result_names)(model)
        by_name = {value.name: value for value in model.graph.outputs}
        model.graph.outputs[:] = [by_name[name] for name in self._signature.output_names]
        _cast_to_reference_dtypes(model, self._signature)
        try:
            return ChangeOpsetPass(opset)(model).model
        except ExportError:
            if self._context.options.opset is not None:
                raise
            return model


def with_state_as_io(signature: Signature) -> Signature:
    """The signature of a program that takes its state as ordinary inputs, and returns it as ordinary outputs."""
    inputs = [*signature.inputs, *(piece.spec for piece in signature.state)]
    outputs = [*signature.outputs, *(piece.output_spec for piece in signature.state)]
    return replace(signature, inputs=inputs, outputs=outputs, state=())


def _cast_to_reference_dtypes(model: ir.Model, signature: Signature) -> None:
    """A loaded trace holds its numbers as doubles, so an integer times one is a double, unlike in its export."""
    editor = GraphEditor(model, "dtype")
    for value, spec in zip(list(model.graph.outputs), signature.outputs, strict=True):
        if spec.dtype == "float64" and value.dtype == ir.DataType.FLOAT:
            editor.cast_output(value, ir.DataType.DOUBLE)


def _resized(example: torch.Tensor, shape: Sequence[int | str]) -> torch.Tensor:
    sizes = [size if isinstance(size, int) else own for size, own in zip(shape, example.shape, strict=True)]
    return example.clone() if sizes == list(example.shape) else example.new_ones(sizes) * example.min()


def _operator_at(error: BaseException) -> str | None:
    """The operator that an exporter was translating when it raised this."""
    if found := _UNSUPPORTED.search(str(error)):
        return found[1] or found[2]
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    nodes = [frame.f_locals.get("node") for frame in frames if "torch.onnx" in frame.f_globals.get("__name__", "")]
    kinds = [node.kind() for node in nodes if isinstance(node, torch.Node)]
    return next((kind for kind in reversed(kinds) if not kind.startswith(("onnx::", "prim::"))), None)


def exporter_refusal(error: BaseException) -> ExportError:
    """The error for the user, from whatever one of PyTorch's exporters has raised."""
    _log.exception("The PyTorch exporter failed")
    operator = _operator_at(error)
    while error.__cause__:
        error = error.__cause__
        operator = _operator_at(error) or operator
    if held := _PYTHON_CLASS.search(str(error)):
        message = f"The script holds an object of the class {held[1]}, which PyTorch's exporter cannot convert."
        hint = "Save it with torch.jit.trace instead, inside a module that takes and returns only tensors."
        return ExportError("unsupported_op", message, hint)
    needed = _NEEDED_OPSET.search(str(error))
    hint = f"Set `opset` to {needed[1]} or later." if needed else _REPLACE_IT
    if operator:
        message = f"{operator} cannot be converted to ONNX: {gist(error, 200)}"
        return ExportError("unsupported_op", message, hint, operators={operator: []})
    return ExportError("unsupported_op", f"PyTorch's exporter cannot convert this model: {gist(error)}", hint)
