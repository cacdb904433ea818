"""Run PyTorch's TorchScript exporter without having it serialise the weights, which takes most of its time."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from torch.onnx._internal.torchscript_exporter import utils

from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.sources.pytorch.translations import symbolics_registered


def export_script(
    module: Any,
    arguments: Sequence[Any],
    free_axes: Mapping[str, Mapping[int, str]],
    opset: int,
    *,
    is_quick: bool,
    results: Any = None,
) -> ir.Model:
    """The model, whose initializers share their memory with PyTorch's tensors.

    `is_quick` leaves out the exporter's two passes of shape inference over the whole graph, which take half of its
    time. It has inferred each node's shape already, and ours follows. Given the module's `results` for these
    arguments, the exporter does not run it again to learn their types.
    """
    weights: dict[str, torch.Tensor] = {}
    usual = utils._model_to_graph

    def keeping_weights(*given: Any, **settings: Any) -> Any:
        made = usual(*given, **settings)
        weights.update(made[1])  # As the graph uses them: transposed, and with batch norms folded in.
        return made

    path = onnx_files.new_path()  # Constants past 2 GB go into files beside it.
    with contextlib.ExitStack() as stack:
        stack.enter_context(symbolics_registered(opset))
        stack.enter_context(patch.object(utils, "_model_to_graph", keeping_weights))
        if is_quick:
            stack.enter_context(patch.object(torch._C, "_jit_pass_onnx_graph_shape_type_inference", lambda *_: None))
            stack.enter_context(torch.jit._fuser.optimized_execution(False))
        if results is not None:
            outputs = utils._get_example_outputs(lambda: results, ())  # type: ignore[no-untyped-call]
            stack.enter_context(patch.object(utils, "_get_example_outputs", lambda *_: outputs))
        torch.onnx.export(
            module,
            tuple(arguments),
            str(path),
            input_names=list(free_axes),
            dynamic_axes=free_axes,
            opset_version=opset,
            export_params=False,
            dynamo=False,
        )
    model = onnx_files.load(path)
    _attach(model.graph, weights)
    _separate_results(model.graph)
    return model


def _separate_results(graph: ir.Graph) -> None:
    """Give each result of a branch or a loop a tensor of its own. ONNX Runtime fills only one of two that share it."""
    for body in list(graph.subgraphs()):
        for position, value in enumerate(list(body.outputs)):
            if value in body.outputs[:position]:
                body.append(copy := ir.node("Identity", [value], outputs=[ir.Value(name=f"{value.name}/{position}")]))
                copy.outputs[0].type, body.outputs[position] = value.type, copy.outputs[0]


def _attach(graph: ir.Graph, weights: Mapping[str, torch.Tensor]) -> None:
    """Turn the inputs that stand for weights into initializers. A tensor that has two names is stored once."""
    stored: dict[object, ir.Value] = {}
    for value in [value for value in graph.inputs if value.name in weights]:
        graph.inputs.remove(value)
        tensor = weights[str(value.name)].detach()
        first = stored.setdefault((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()), value)
        if first is value or value.is_graph_output():
            value.const_value = ir.tensor(tensor.contiguous(), name=value.name)
            graph.register_initializer(value)
        else:
            value.replace_all_uses_with(first)
