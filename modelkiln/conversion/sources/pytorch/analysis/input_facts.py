"""Find what a graph shows about its inputs: the constants that it compares with, and which inputs are offsets."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.analysis.dataflow import Call, Dataflow, Value, values_in

_COMPARISONS = {
    *("bucketize", "clamp", "clamp_max", "clamp_min", "clip", "eq", "fmax", "fmin", "ge", "greater", "greater_equal"),
    *("gt", "hardshrink", "hardtanh", "isclose", "isin", "le", "less", "less_equal", "lt", "max", "maximum", "min"),
    *("minimum", "ne", "not_equal", "searchsorted", "softshrink", "threshold"),
}
_COMPARED_ARGUMENTS = {
    *("boundaries", "lambd", "max", "max_val", "min", "min_val", "other", "self", "sorted_sequence", "test_element"),
    *("test_elements", "threshold"),
}
_SPECIAL_VALUES = {
    **dict.fromkeys(("isnan", "nanmean", "nansum"), (math.nan,)),
    **dict.fromkeys(("isfinite", "nan_to_num"), (math.nan, math.inf, -math.inf)),
    "isinf": (math.inf, -math.inf),
    "isneginf": (-math.inf,),
    "isposinf": (math.inf,),
}
_KEEPS_VALUES = {
    *("GetAttr", "_to_copy", "alias", "clone", "contiguous", "detach", "detach_", "flatten", "lift_fresh_copy"),
    *("reshape", "to", "type_as", "view"),
}
_MOST_ELEMENTS = 16


def compared_constants(flow: Dataflow) -> list[float]:
    origins, found = _origins(flow), list[float]()
    for call in flow.graph.all_calls():
        operator, operands = call.operator.removesuffix("_"), values_in(call.arguments)
        if not any(value.is_tensor for value in operands):
            continue
        found += _SPECIAL_VALUES.get(operator, ())
        if operator in ("eq", "ne") and len(operands) == 2 and operands[0] == operands[1]:
            found.append(math.nan)
        if operator in _COMPARISONS:
            found += _constants_in(call, flow, origins)
    return list(dict.fromkeys(found))


def offset_inputs(flow: Dataflow, names: Sequence[str]) -> dict[str, str]:
    """The inputs that an embedding bag takes as offsets, each with the input that it divides."""
    origins, inputs, found = _origins(flow), dict(zip(flow.graph.inputs, names, strict=False)), {}
    for call in (call for call in flow.graph.all_calls() if "embedding_bag" in call.operator):
        offsets, indices = (origins.get(call.arguments[name], call.arguments[name]) for name in ("offsets", "indices"))
        divided = [indices] if indices in inputs else flow.graph.inputs_behind(indices)
        if offsets in inputs and len(divided) == 1:
            found[inputs[offsets]] = inputs[divided[0]]
    return found


def _origins(flow: Dataflow) -> dict[Value, Value]:
    """For each value that has another's elements, the first that had them."""
    origins: dict[Value, Value] = {}
    for call in flow.graph.all_calls():
        if call.operator in _KEEPS_VALUES and (sources := values_in(call.arguments)):
            origins[call.results[0]] = origins.get(sources[0], sources[0])
        elif call.operator in ("If", "unchecked_cast"):  # A scripted bag checks and unwraps its offsets.
            for position, result in enumerate(call.results):
                outputs = [block.outputs[position] for block in call.blocks] or list(call.arguments.values())
                if values := values_in(outputs):
                    origins[result] = values[-1]
    return {value: _first(value, origins) for value in origins}


def _first(value: Value, origins: dict[Value, Value]) -> Value:
    while value in origins:
        value = origins[value]
    return value


def _constants_in(call: Call, flow: Dataflow, origins: dict[Value, Value]) -> Iterator[float]:
    for name in (name for name in call.arguments if name in _COMPARED_ARGUMENTS):
        content: Any = call.arguments[name]
        if isinstance(content, Value):
            content = flow.stored.get(origins.get(content, content))
        if isinstance(content, torch.Tensor) and content.numel() <= _MOST_ELEMENTS and not content.is_complex():
            yield from content.flatten().tolist()
        elif isinstance(content, int | float) and not isinstance(content, bool):
            yield content
