"""Find how coarsely a graph computes, from its own types and quantisation steps."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from modelkiln.conversion.core.original import EIGHT_BIT_RESOLUTION, Rounding
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.sources.pytorch.analysis.dataflow import Call, Dataflow, Value, values_in

_RESOLUTIONS = {"float16": 2**-10}
_SCALES = ("output_scale", "Y_scale_i", "scale", "scales")
_FLOAT_LAYERS = {"_convolution", "conv1d", "conv2d", "linear"}  # A step in one input moves them by its weight.
# How far each operator's result moves at most, where its input moves by 1.
_SLOPES = {
    **dict.fromkeys(("adaptive_avg_pool1d", "adaptive_avg_pool2d", "avg_pool1d", "avg_pool2d", "cat", "clamp"), 1.0),
    **dict.fromkeys(("clone", "contiguous", "dequantize", "dropout", "flatten", "getitem", "hardtanh"), 1.0),
    **dict.fromkeys(("ListConstruct", "max_pool1d", "max_pool2d", "mean", "permute", "relu", "reshape"), 1.0),
    **dict.fromkeys(("select", "slice", "squeeze", "tanh", "to", "transpose", "unsqueeze", "view"), 1.0),
    **dict.fromkeys(("__interpolate", "upsample_bilinear2d", "upsample_nearest2d"), 1.0),
    "hardsigmoid": 1 / 6,
    "log_softmax": 2.0,
    "sigmoid": 0.25,
    "softmax": 0.5,
}


def rounding_of(flow: Dataflow, signature: Signature, result_names: Sequence[str]) -> Rounding:
    """A quantised output's step is that of the last tensor that was rounded on the way to it."""
    if not rounds_activations(flow):
        return Rounding(max(_RESOLUTIONS.get(spec.dtype, 0) for spec in (*signature.inputs, *signature.outputs)))
    makers = {result: call for call in flow.graph.all_calls() for result in call.results}

    def number(argument: Any) -> float:
        if isinstance(argument, Value) and argument not in flow.stored:
            sources = values_in(makers[argument].arguments) if argument in makers else []
            return number(sources[0]) if len(sources) == 1 else 0
        content = flow.stored[argument] if isinstance(argument, Value) else argument
        is_real = isinstance(content, float) or (isinstance(content, torch.Tensor) and not content.is_quantized)
        return float(torch.as_tensor(content).detach().abs().max()) if is_real else 0

    @functools.cache
    def step(value: Value) -> float:
        if not (call := makers.get(value)):
            return 0
        if (scale := _scale_of(call)) is not None:
            return number(scale)
        if call.operator == "If":
            return max(map(step, values_in([block.outputs for block in call.blocks])), default=0)
        if call.operator in _FLOAT_LAYERS and call.library == "aten":
            moved = step(call.arguments["input"])
            return moved and moved * number(call.arguments["weight"])
        slope = _SLOPES.get(call.operator.removesuffix("_"), _SLOPES.get(call.operator.removeprefix("_"), 0))
        return slope and slope * max(map(step, values_in(call.arguments)), default=0)

    def leaves(value: Value) -> list[Value]:
        call = makers.get(value)
        if not call or not call.operator.endswith("Construct"):
            return [value]
        return [leaf for each in values_in(call.arguments) for leaf in leaves(each)]

    results = [leaf for value in values_in(flow.graph.outputs) for leaf in leaves(value)]
    steps = dict(zip(result_names, map(step, results), strict=True)) if len(results) == len(result_names) else {}
    reals = [spec.name for spec in signature.outputs if spec.dtype.startswith("float") and steps.get(spec.name)]
    counts = frozenset(spec.name for spec in signature.inputs if spec.dtype in ("int8", "uint8"))
    return Rounding(EIGHT_BIT_RESOLUTION, {name: steps[name] for name in reals}, counts)


def rounds_activations(flow: Dataflow) -> bool:
    """Quantised weights alone round nothing."""
    rounded = (values_in(call.arguments)[:1] for call in flow.graph.all_calls() if _scale_of(call) is not None)
    return any(flow.graph.inputs_behind(value) for values in rounded for value in values)


def _scale_of(call: Call) -> Any:
    if "quant" not in call.name:
        return None
    return next((call.arguments[name] for name in _SCALES if call.arguments.get(name) is not None), None)
