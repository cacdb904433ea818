"""A scripted or traced module."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch._export.converter import TS2EPConverter

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.options import MIN_OPSET
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.tensors import Shapes
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.recognise.pickles import HOW_TO_SAVE
from modelkiln.conversion.sources.pytorch.exported_program import to_onnx
from modelkiln.conversion.sources.pytorch.program import TRAINING_ARGUMENT, dtype_name

_NEWEST_OPSET = 20

_log = logging.getLogger(__name__)


class TorchScript:
    """A module from a file that `refuse_unsafe_torchscript` has accepted."""

    opset = MIN_OPSET

    def __init__(self, file: File) -> None:
        self._module, self.was_training = _in_eval_mode(file)
        graph = self._module.forward.graph
        kinds = (node.kind() for node in _nodes_in(graph))
        self.operators = Counter(kind.removeprefix("aten::") for kind in kinds if not kind.startswith("prim::"))
        self.inputs = _inputs(self._module, file)

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        with torch.jit._fuser.optimized_execution(False):  # Otherwise later runs are fused, and round differently.
            return self._module(*tensors)

    def _return_a_tuple(self) -> None:
        """Make a module that returns a dictionary return its values, since the exporter takes no dictionary."""
        graph = self._module.forward.graph
        if (result := next(graph.outputs()).node()).kind() == "prim::DictConstruct":
            values = list(result.inputs())[1::2]
            graph.eraseOutput(0)
            for value in values:
                graph.registerOutput(value)
            graph.makeMultiOutputIntoTuple()

    def export(self, examples: Sequence[torch.Tensor], shapes: Shapes, opset: int) -> ir.Model:
        self._return_a_tuple()
        free = {
            name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
            for name, shape in shapes.items()
        }
        try:
            return self._export(examples, free, opset)
        except RuntimeError as refusal:
            # This exporter loses the ranks behind some reshapes, as in nn.MultiheadAttention. The newer one does not.
            _log.exception("The TorchScript exporter failed")
            try:
                program = TS2EPConverter(self._module, tuple(examples)).convert()
                return to_onnx(program, opset)
            except Exception:
                _log.exception("So did torch.export")
                raise refusal from None

    def _export(self, examples: Sequence[torch.Tensor], free: dict[str, dict[int, str]], opset: int) -> ir.Model:
        path = onnx_files.new_path()
        torch.onnx.export(
            self._module,
            tuple(examples),
            str(path),
            input_names=list(free),
            dynamic_axes=free,
            opset_version=min(opset, _NEWEST_OPSET),
            dynamo=False,
        )
        return onnx_files.load(path)


def _in_eval_mode(file: File) -> tuple[Any, bool]:
    """The module, and whether it was in training mode."""
    module = _load(file)
    was_training = any(getattr(part, "training", False) for part in module.modules())
    module.eval()
    torch._C._jit_pass_inline(module.forward.graph)
    return module, _switch_training_off(module.forward.graph) or was_training


def _load(file: File) -> Any:
    with contextlib.suppress(RuntimeError):  # It fails if the traced inputs were on a GPU.
        return torch.jit.load(file.path, map_location="cpu", _restore_shapes=True)  # type: ignore[no-untyped-call]
    try:
        return torch.jit.load(file.path, map_location="cpu")  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        if "Unknown builtin op" in str(error) or "Unknown type name" in str(error):
            message = f"{file.name} uses an operator from outside PyTorch: {gist(error, 120)}"
            hint = "Export it with torch.onnx.export where that library is installed, and upload the ONNX model."
            raise ModelkilnError("unsupported_op", message, hint) from error
        raise file.damaged(gist(error)) from error


def _nodes_in(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes_in(inner)


def _switch_training_off(graph: Any) -> bool:
    """Clear the training flags that tracing wrote into the graph as constants, where eval() does not reach."""
    changed = False
    for node in list(_nodes_in(graph)):
        argument = TRAINING_ARGUMENT.get(node.kind().removeprefix("aten::"))
        if argument is None or node.schema() == "(no schema)":
            continue
        given = dict(
            zip((entry.name for entry in torch._C.parse_schema(node.schema()).arguments), node.inputs(), strict=False)
        )
        has_no_statistics = "running_mean" in given and given["running_mean"].node().mustBeNone()
        if given[argument].toIValue() is True and not has_no_statistics:
            with graph.insert_point_guard(node):
                node.replaceInput(list(given).index(argument), graph.insertConstant(False))
            changed = True
    return changed


def _inputs(module: Any, file: File) -> list[TensorSpec]:
    arguments = [entry for entry in module.forward.schema.arguments[1:] if not entry.has_default_value()]
    if odd := [f"{entry.name}: {entry.type}" for entry in arguments if not isinstance(entry.type, torch.TensorType)]:
        message = f"{file.name} takes {', '.join(odd)}, and an ONNX model takes only tensors."
        raise ModelkilnError("unsupported_op", message, f"Wrap it in a module that takes tensors, then: {HOW_TO_SAVE}")
    traced = [value.type() for value in module.forward.graph.inputs()][1:]
    return [
        TensorSpec(name=entry.name, dtype=dtype_name(kind.dtype()) if kind.dtype() else "", shape=kind.sizes())
        for entry, kind in zip(arguments, traced, strict=False)
    ]
