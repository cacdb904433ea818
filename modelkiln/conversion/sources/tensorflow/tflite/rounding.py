"""How coarsely a TFLite model computes, as its own tensors say."""

from collections.abc import Mapping
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from modelkiln.conversion.core.original import EIGHT_BIT_RESOLUTION, Rounding
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer

# Their result has the values of their first input.
KEEPS_VALUES = {"DEQUANTIZE", "EXPAND_DIMS", "RESHAPE", "SQUEEZE", "TRANSPOSE"}
_ROUNDS_NOTHING = {*KEEPS_VALUES, "DENSIFY", "GATHER", "GATHER_ND"}
_SIXTEEN_BIT_RESOLUTION = 2**-12  # That of the tables in which LiteRT looks up tanh and the like.


def is_quantised(model: Any) -> bool:
    tensors = (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors)
    return any(tensor.type in flatbuffer.EIGHT_BIT and flatbuffer.step_of(tensor) for tensor in tensors)


def rounds_activations(model: Any) -> bool:
    """Whether any result is rounded to a quantisation step. Quantised weights alone round nothing."""
    return bool(_rounded_types(model))


def rounds_to_sixteen_bits(model: Any) -> bool:
    """Whether results are rounded, but none more coarsely than to sixteen bits."""
    return _rounded_types(model) == {schema.TensorType.INT16}


def _rounded_types(model: Any) -> set[int]:
    return {
        subgraph.tensors[number].type
        for kind, operator, subgraph in flatbuffer.operators_of(model)
        if kind not in _ROUNDS_NOTHING
        for number in flatbuffer.numbers(operator.outputs)
        if flatbuffer.step_of(subgraph.tensors[number])
    }


def rounding_of(
    model: Any, inputs: Mapping[str, int], outputs: Mapping[str, int], scores: Mapping[str, int]
) -> Rounding:
    """The model's rounding. The mappings have the numbers of those tensors in its first subgraph."""
    is_wide = rounds_to_sixteen_bits(model)
    if not is_wide and not (is_quantised(model) and rounds_activations(model)):
        return Rounding()
    main = model.subgraphs[0]
    sources = {
        int(operator.outputs[0]): int(operator.inputs[0])
        for kind, operator, subgraph in flatbuffer.operators_of(model)
        if subgraph is main and kind in KEEPS_VALUES
    }

    def step(number: int) -> float:
        if flatbuffer.step_of(main.tensors[number]):
            return 1  # Its integers count steps.
        while number in sources and not flatbuffer.step_of(main.tensors[number]):
            number = sources[number]
        return flatbuffer.step_of(main.tensors[number])

    return Rounding(
        _SIXTEEN_BIT_RESOLUTION if is_wide else EIGHT_BIT_RESOLUTION,
        {name: step(number) for name, number in {**outputs, **scores}.items() if step(number)},
        frozenset(name for name, number in inputs.items() if flatbuffer.step_of(main.tensors[number])),
    )
