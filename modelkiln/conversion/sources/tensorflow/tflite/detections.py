"""The rows that TFLite_Detection_PostProcess leaves unwritten. In its fast mode they hold whatever was in memory."""

from collections.abc import Mapping
from typing import Any

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer


def counts_of(model: Any, outputs: Mapping[str, int]) -> dict[str, int]:
    """For each output that lists detections, the number of the output tensor that counts them."""
    main, counts = model.subgraphs[0], dict[str, int]()
    for kind, operator, subgraph in flatbuffer.operators_of(model):
        if kind == "TFLite_Detection_PostProcess" and subgraph is main and operator.outputs[-1] in main.outputs:
            *lists, count = map(int, operator.outputs)
            counts |= {name: count for name, number in outputs.items() if number in lists}
    return counts


def zeroed_after(detections: Array, count: Array) -> Array:
    zeroed = detections.copy()
    zeroed[:, int(count.item()) :] = 0
    return zeroed
