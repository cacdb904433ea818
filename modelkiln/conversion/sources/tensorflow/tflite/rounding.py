"""How coarsely a TFLite model computes, as its own tensors say."""

from collections.abc import Mapping
from typing import Any

from modelkiln.conversion.core.original import EIGHT_BIT_RESOLUTION, Rounding
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer

# Their result has the values of their first input.
_KEEPS_VALUES = {"DEQUANTIZE", "EXPAND_DIMS", "RESHAPE", "SQUEEZE", "TRANSPOSE"}
_ROUNDS_NOTHING = {*_KEEPS_VALUES, "DENSIFY", "GATHER", "GATHER_ND"}


def is_quantised(model: Any) -> bool:
    tensors = (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors)
    return any(tensor.type in flatbuffer.EIGHT_BIT and flatbuffer.step_of(tensor) for tensor in tensors)


def rounds_activations(model: Any) -> bool:
    """Whether any result is rounded to a quantisation step. Quantised weights alone round nothing."""
    return any(
        flatbuffer.step_of(subgraph.tensors[number])
        for kind, operator, subgraph in flatbuffer.operators_of(model)
        if kind not in _ROUNDS_NOTHING
        for number in operator.outputs
    )


def rounding_of(model: Any, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> Rounding:
    """The model's rounding. `inputs` and `outputs` have the numbers of those tensors in its first subgraph."""
    if not is_quantised(model) or not rounds_activations(model):
        return Rounding()
    main = model.subgraphs[0]
    sources = {
        int(operator.outputs[0]): int(operator.inputs[0])
        for kind, operator, subgraph in flatbuffer.operators_of(model)
        if subgraph is main and kind in _KEEPS_VALUES
    }

    def step(number: int) -> float:
        if flatbuffer.step_of(main.tensors[number]):
            return 1  # Its integers count steps.
        while number in sources and not flatbuffer.step_of(main.tensors[number]):
            number = sources[number]
        return flatbuffer.step_of(main.tensors[number])

    return Rounding(
        EIGHT_BIT_RESOLUTION,
        {name: step(number) for name, number in outputs.items() if step(number)},
        frozenset(name for name, number in inputs.items() if flatbuffer.step_of(main.tensors[number])),
    )
