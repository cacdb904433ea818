"""The float operators that PyTorch's quantised ones stand for. Their weights stay in eight bits."""

import re
from collections.abc import Callable
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.edits.building import insert, insert_list, insert_node

_Arguments = dict[str, Any]  # By name. Packed weights are there as themselves, and all else as the graph's values.
Form = Callable[[Any, str, _Arguments], Any]

# The exporter folds whatever it can run on constants, so these have no kernels.
torch.library.define("modelkiln::dequantise", "(Tensor steps, Tensor scale, Tensor zero, int axis) -> Tensor")
torch.library.define("modelkiln::unfolded", "(Tensor weights) -> Tensor")

_FUSED_ACTIVATION = re.compile(r"(?:linear|conv\dd|add|mul|cat|batch_norm).*?_(leaky_relu|relu|tanh)(?:_|$)")
_RESULT_SETTINGS = {"inplace", "output_scale", "output_zero_point", "scale", "zero_point"}


def float_form(graph: Any, operator: str, arguments: _Arguments) -> Any:
    """Insert the float form of `quantized::operator` or the like. Returns its results, or None if there is none."""
    form = next((form for pattern, form in _FORMS.items() if re.fullmatch(pattern, operator)), None)
    result = form(graph, operator, arguments) if form else None
    if result is not None and (fused := _FUSED_ACTIVATION.match(operator)):
        return insert(graph, fused[1], result, *[arguments["negative_slope"]] if fused[1] == "leaky_relu" else [])
    return result


def dequantised(graph: Any, weight: torch.Tensor) -> Any:
    if not weight.is_quantized:
        return graph.insertConstant(weight.detach())
    steps = weight.int_repr().contiguous()
    scale, zero, axis = quantisation_of(weight)
    return insert(graph, "modelkiln::dequantise", steps, scale, zero.to(steps.dtype), axis or 0)


def quantisation_of(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int | None]:
    """Its scales, its zero points, and their axis if it has one of each for every channel."""
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return torch.tensor([tensor.q_scale()]), torch.tensor([tensor.q_zero_point()]), None
    return tensor.q_per_channel_scales().float(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()


def _weight_and_bias(graph: Any, weight: torch.Tensor, bias: torch.Tensor | None) -> tuple[Any, Any]:
    return dequantised(graph, weight), None if bias is None else bias.detach()


def _linear(graph: Any, _: str, arguments: _Arguments) -> Any:
    return insert(graph, "linear", arguments["X"], *_weight_and_bias(graph, *arguments["W_prepack"].unpack()))


def _convolution(graph: Any, operator: str, arguments: _Arguments) -> Any:
    packed = arguments["packed_weight" if "packed_weight" in arguments else "weight"]
    kind = re.sub(r"(\dd).*", r"\1", operator)
    rank = int(kind[-2])  # One axis is packed as the last of two.
    weights = _weight_and_bias(graph, *getattr(torch.ops.quantized, f"{kind}_unpack")(packed))
    stride, padding, dilation, extra = (
        sizes[-rank:] for sizes in (packed.stride(), packed.padding(), packed.dilation(), packed.output_padding())
    )
    settings = (extra, packed.groups(), dilation) if packed.transpose() else (dilation, packed.groups())
    result = insert(graph, kind, arguments["qx"], *weights, stride, padding, *settings)
    return insert(graph, "add", result, arguments["qaccum"]) if "qaccum" in arguments else result


def _cell(graph: Any, operator: str, arguments: _Arguments) -> Any:
    kind = operator.removeprefix("quantized_").removesuffix("_dynamic")
    weights, biases = zip(
        *(_weight_and_bias(graph, *arguments[name].unpack()) for name in ("w_ih", "w_hh")), strict=True
    )
    given = [arguments["input"], arguments["hx"], *weights, *biases]
    return insert_node(graph, f"aten::{kind}", given, 2 if kind == "lstm_cell" else 1)


def _recurrent(graph: Any, operator: str, arguments: _Arguments) -> Any:
    tensors = []
    for cell in arguments["params"]:
        (*_, products), _ = cell.__getstate__()
        weights, biases = zip(*(_weight_and_bias(graph, *each.unpack()) for each in products), strict=True)
        tensors += [*weights, *biases]
    given = {name: value for name, value in arguments.items() if name not in ("dtype", "use_dynamic")}
    given["params"], kind = insert_list(graph, tensors), operator.removeprefix("quantized_")
    return insert_node(graph, f"aten::{kind}", list(given.values()), 3 if kind == "lstm" else 2)


def _table(graph: Any, packed: Any) -> Any:
    """An embedding's rows. Their zero points are fractions, which DequantizeLinear does not take."""
    table = packed.unpack()
    scale, zero, _ = quantisation_of(table)
    steps = insert(graph, "modelkiln::dequantise", table.int_repr(), scale, torch.zeros_like(scale).byte(), 0)
    return insert(graph, "sub", steps, (scale * zero).unsqueeze(1))


def _embedding(graph: Any, _: str, arguments: _Arguments) -> Any:
    return insert(graph, "embedding", _table(graph, arguments["weight"]), arguments["indices"])


def _embedding_bag(graph: Any, _: str, arguments: _Arguments) -> Any:
    """The kernel sums, whatever mode the layer had."""
    ids, offsets = arguments["indices"], arguments["offsets"]
    table, weights = _table(graph, arguments["weight"]), arguments["per_sample_weights"]
    if not offsets.node().mustBeNone():
        given = [table, ids, offsets, False, 0, False, weights, arguments["include_last_offset"]]
        return insert_node(graph, "aten::embedding_bag", given, 4)[0]
    rows = insert(graph, "embedding", table, ids)
    if not weights.node().mustBeNone():
        rows = insert(graph, "mul", rows, insert(graph, "unsqueeze", weights, 2))
    sums = insert(graph, "sum", rows, [1])
    # With that flag, the kernel takes the start of the last row for the end of the last bag.
    return insert(graph, "slice", sums, 0, 0, -1) if arguments["include_last_offset"].toIValue() else sums


def _arithmetic(graph: Any, operator: str, arguments: _Arguments) -> Any:
    return insert(graph, operator[:3], arguments["qa"], arguments.get("qb", arguments.get("b")))


def _batch_norm(graph: Any, _: str, arguments: _Arguments) -> Any:
    x, weight, bias, mean, variance, epsilon, *_rest = arguments.values()
    return insert(graph, "batch_norm", x, weight, bias, mean, variance, False, 0.0, epsilon, False)


def _instance_norm(graph: Any, _: str, arguments: _Arguments) -> Any:
    x, weight, bias, epsilon, *_rest = arguments.values()
    return insert(graph, "instance_norm", x, weight, bias, None, None, True, 0.0, epsilon, False)


def _elu(graph: Any, operator: str, arguments: _Arguments) -> Any:
    settings = (arguments[name] for name in ("alpha", "scale", "input_scale") if name in arguments)
    return insert(graph, operator, arguments["self"], *settings)


def _namesake(graph: Any, operator: str, arguments: _Arguments) -> Any:
    given = (value for name, value in arguments.items() if name not in _RESULT_SETTINGS)
    return insert(graph, operator.replace("cat_relu", "cat").removeprefix("quantized_"), *given)


_FORMS: dict[str, Form] = {
    r"linear(_relu|_leaky_relu|_tanh)?(_dynamic(_fp16)?)?": _linear,
    r"conv(_transpose)?\dd(_add)?(_relu)?": _convolution,
    r"quantized_\w+_cell_dynamic": _cell,
    r"quantized_(lstm|gru)": _recurrent,
    r"embedding_byte": _embedding,
    r"embedding_bag_byte": _embedding_bag,
    r"(add|mul)(_scalar)?(_relu)?": _arithmetic,
    r"(quantized_)?batch_norm(\dd)?(_relu)?": _batch_norm,
    r"instance_norm": _instance_norm,
    r"c?elu": _elu,
    r"cat(_relu)?|clamp|(group|layer)_norm|hardswish|(leaky_|p)relu|matmul|relu6|sigmoid|softmax|threshold": _namesake,
    r"(quantized_)?max_pool\dd": _namesake,
    r"dequantize|dropout|quantize_per_(channel|tensor)": lambda _graph, _name, arguments: next(
        iter(arguments.values())
    ),
}
