"""How coarsely a TFLite model computes, as its own tensors say."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modelkiln.conversion.core.original import EIGHT_BIT_RESOLUTION, Rounding
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer

# Their result has the values of their first input.
_KEEPS_VALUES = {"DEQUANTIZE", "EXPAND_DIMS", "RESHAPE", "SQUEEZE", "TRANSPOSE"}


def is_quantised(model: Any) -> bool:
    tensors = (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors)
    return any(tensor.type in flatbuffer.EIGHT_BIT and _scale(tensor) for tensor in tensors)


def rounding_of(model: Any, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> Rounding:
    """The model's rounding. `inputs` and `outputs` have the numbers of those tensors in its first subgraph."""
    if not is_quantised(model):
        return Rounding()
    main = model.subgraphs[0]
    sources = {
        int(operator.outputs[0]): int(operator.inputs[0])
        for kind, operator, subgraph in flatbuffer.operators_of(model)
        if subgraph is main and kind in _KEEPS_VALUES
    }

    def step(number: int) -> float:
        if _scale(main.tensors[number]):
            return 1  # Its integers count steps.
        while number in sources and not _scale(main.tensors[number]):
            number = sources[number]
        return _scale(main.tensors[number])

    return Rounding(
        EIGHT_BIT_RESOLUTION,
        {name: step(number) for name, number in outputs.items() if step(number)},
        frozenset(name for name, number in inputs.items() if _scale(main.tensors[number])),
    )


def _scale(tensor: Any) -> float:
    """The size of an integer tensor's quantisation step, or 0 if it has none."""
    scales = tensor.quantization.scale if tensor.quantization and tensor.type not in flatbuffer.FLOATS else None
    return 0 if scales is None else float(np.max(scales, initial=0))
