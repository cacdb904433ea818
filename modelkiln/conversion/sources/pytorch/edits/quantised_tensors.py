"""Rewrite a quantised graph in float, with each quantised result rounded to its steps.

The rounding becomes a Q/DQ pair. A run shows which tensors are quantised and how, whatever operator made them.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.analysis.script_reader import schema_of
from modelkiln.conversion.sources.pytorch.edits.building import after, all_nodes, insert, is_tensor, refusal
from modelkiln.conversion.sources.pytorch.edits.probe import observe
from modelkiln.conversion.sources.pytorch.edits.quantised_layers import dequantised, float_form, quantisation_of

_QUANTISED = re.compile(r"quantized::\w+|aten::((de)?quantize\w*|int_repr|q_scale|q_zero_point)")
_PREPARES_WEIGHTS = re.compile(r"quantized::(\w+_prepack\w*|make_\w+)")
_EXPANDS_WEIGHTS = re.compile(r"aten::_?fake_quantize|quantized_decomposed::(dequantize|fake)")
_HINT = "Upload the model as it was before it was quantised."

Contents = Mapping[Any, Any]


def quantised_contents(module: Any, arguments: Sequence[Any]) -> Contents:
    """The quantised tensors and packed weights of a run on `arguments`, by the graph's values."""
    nodes = all_nodes(module.forward.graph)
    if not any(_QUANTISED.fullmatch(node.kind()) for node in nodes):
        return {}
    values = [value for node in nodes for value in node.outputs() if is_tensor(value) or _is_packed(value)]
    seen = zip(values, observe(module, arguments, values), strict=True)
    return {value: each[0] for value, each in seen if each and (_is_packed(value) or each[0].is_quantized)}


def dequantise_results(graph: Any, contents: Contents) -> None:
    """Make the graph return real numbers, so that the exporter counts each quantised result once."""
    for result in (value for value in graph.outputs() if value.node().kind() == "prim::TupleConstruct"):
        with graph.insert_point_guard(result.node()):
            for position, value in enumerate(list(result.node().inputs())):
                if value in contents:
                    result.node().replaceInput(position, insert(graph, "dequantize", value))
    if (only := next(graph.outputs())) in contents:
        graph.return_node().replaceInput(0, insert(graph, "dequantize", only))


def compute_in_float(graph: Any, contents: Contents) -> None:
    """The graph no longer runs in PyTorch afterwards. Raises `ExportError`."""
    if not contents:
        return
    contents = dict(contents)
    for node in all_nodes(graph):
        tensors = [contents.pop(value) if is_tensor(value) and value in contents else None for value in node.outputs()]
        with after(graph, node) as marker:
            for old, new, tensor in zip(node.outputs(), _results(graph, node, tensors, contents), tensors, strict=True):
                if tensor is not None:
                    new = new if node.kind().startswith("prim::") else _rounded(graph, new, tensor)
                    contents[new] = tensor
                if new is not old:
                    old.replaceAllUsesAfterNodeWith(marker, new)
        if _is_replaced(node):
            node.destroy()
    torch._C._jit_pass_dce(graph)


def keep_weights_quantised(graph: Any) -> None:
    """Stop the exporter from folding quantised weights to float, which ONNX Runtime would quantise in its own way."""
    computed = set(list(graph.inputs())[1:])
    for node in all_nodes(graph):
        if list(node.blocks()) or not computed.isdisjoint(node.inputs()):
            computed.update(node.outputs())
        elif _EXPANDS_WEIGHTS.match(node.kind()):
            with graph.insert_point_guard(node):
                node.replaceInput(0, insert(graph, "modelkiln::unfolded", node.inputsAt(0)))


def _is_replaced(node: Any) -> bool:
    return bool(_QUANTISED.fullmatch(node.kind())) and not _PREPARES_WEIGHTS.fullmatch(node.kind())


def _results(graph: Any, node: Any, tensors: list[Any], contents: Contents) -> Sequence[Any]:
    """A node's results in float, before they are rounded."""
    operator, schema = node.kind().partition("::")[2], schema_of(node)
    if operator in ("Constant", "GetAttr") and tensors[0] is not None:
        return [dequantised(graph, tensors[0])]
    if not schema or not _is_replaced(node):
        return list(node.outputs())
    if any(_is_packed(value) and value not in contents for value in node.inputs()):
        raise refusal(node, "it is in a branch that none of the example inputs takes", _HINT)
    if operator in ("int_repr", "q_scale", "q_zero_point"):
        return [_property(graph, operator, node.input(), contents[node.input()])]
    pairs = zip(schema.arguments, node.inputs(), strict=True)
    arguments = {entry.name: contents[value] if _is_packed(value) else value for entry, value in pairs}
    if operator.startswith("add") and "b" in arguments:  # The kernel adds a whole number of steps.
        step, number = contents[arguments["qa"]].q_scale(), arguments["b"].toIValue()
        arguments["b"] = arguments["b"] if number is None else round(float(number) / step) * step
    if (results := float_form(graph, operator, arguments)) is None:
        raise refusal(node, "no float operator is known for it", _HINT)
    return results if isinstance(results, list) else [results]


def _property(graph: Any, operator: str, value: Any, tensor: torch.Tensor) -> Any:
    if operator != "int_repr":
        return graph.insertConstant(getattr(tensor, operator)())
    steps = insert(graph, "round", insert(graph, "div", value, tensor.q_scale()))
    return insert(graph, "to", insert(graph, "add", steps, tensor.q_zero_point()), tensor.int_repr().dtype)


def _rounded(graph: Any, value: Any, like: torch.Tensor) -> Any:
    (scale, zero, axis), limits = quantisation_of(like), torch.iinfo(like.dtype)
    if axis is None:
        return insert(
            graph, "fake_quantize_per_tensor_affine", value, scale.item(), zero.item(), limits.min, limits.max
        )
    return insert(graph, "fake_quantize_per_channel_affine", value, scale, zero.int(), axis, limits.min, limits.max)


def _is_packed(value: Any) -> bool:
    return bool(
        re.fullmatch(r"(List\[)?__torch__\.torch\.classes\.(quantized|rnn)\.\w+\]?", value.type().annotation_str)
    )
