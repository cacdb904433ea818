"""What a TFLite model shows about its inputs."""

from typing import Any

import numpy as np

from modelkiln.conversion.core.original import InputFacts
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer

_COMPARISONS = {"EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "MAXIMUM", "MINIMUM"}
_MOST_VALUES = 16  # A constant with more different values is a table, not a marker.


def input_facts_of(model: Any) -> InputFacts:
    compared: list[float] = []
    operators = list(flatbuffer.operators_of(model))
    stored_as = {(id(graph), op.outputs[0]): op.inputs[0] for kind, op, graph in operators if kind == "DEQUANTIZE"}
    for kind, operator, subgraph in operators:
        if kind not in _COMPARISONS:
            continue
        if kind in ("EQUAL", "NOT_EQUAL") and operator.inputs[0] == operator.inputs[1]:
            compared.append(np.nan)
        for number in operator.inputs:
            compared += _values(model, subgraph.tensors[stored_as.get((id(subgraph), number), number)])
    return InputFacts(compared=tuple(dict.fromkeys(compared)))


def _values(model: Any, tensor: Any) -> list[float]:
    """The different values of a constant, as real numbers if it is quantised."""
    if not flatbuffer.is_constant(model, tensor) or tensor.type not in flatbuffer.NUMPY_TYPES or tensor.sparsity:
        return []
    values = np.unique(flatbuffer.values_of(model, tensor))
    if (step := flatbuffer.step_of(tensor)) and tensor.quantization.zeroPoint is not None:
        values = (values.astype(np.float32) - int(tensor.quantization.zeroPoint[0])) * step
    return list(values.tolist()) if len(values) <= _MOST_VALUES else []
