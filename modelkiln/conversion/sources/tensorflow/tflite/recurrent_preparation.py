"""Rewrite the exporter's fused recurrent operators as one operator for each direction, with no hidden state."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer
from modelkiln.conversion.sources.tensorflow.tflite.editing import Editor
from modelkiln.conversion.sources.tensorflow.tflite.recurrent import STATES, RecurrentLayer, recurrent_layers

_LARGEST_INT16 = 2**15 - 1
_GATE_STEP = 2**-12  # Of the integer kernel's gates, before their activation.


def separate_directions(model: Any) -> None:
    """Each new operator names its operands, since tf2onnx drops the absent ones, and gives its last state too."""
    for layer in recurrent_layers(model):
        editor, directions = Editor(model, layer.subgraph, layer.operator), layer.directions()
        zeros, results = layer.unset_states(), list(layer.operator.outputs)
        is_merged = len(results) < len(directions)
        if is_merged:
            results = [editor.tensor(shape=[-1] * 3) for _ in directions]
        last_states: dict[int, int] = {}
        for operands, result in zip(directions, results, strict=False):
            tensors = {role: layer.subgraph.tensors[number] for role, number in operands.items()}
            given = {role: _readable(editor, number) for role, number in operands.items() if number not in zeros}
            last = {
                operands[role]: editor.tensor(shape=[-1, tensors[role].shape[-1]])
                for role in STATES
                if role in operands
            }
            editor.custom(
                "LstmPass" if "c" in operands else "RnnPass",
                list(given.values()),
                [result, *last.values()],
                roles=" ".join(given),
                is_backward=operands is not directions[0],
                is_time_major=layer.is_time_major,
                **_arithmetic(layer, tensors),
            )
            last_states |= last
        if is_merged:
            options = schema.ConcatenationOptionsT(axis=2)
            editor.builtin("CONCATENATION", *results, options=options, result=layer.operator.outputs[0])
        _hand_on(layer, last_states)
        editor.remove_place()


def _readable(editor: Editor, number: int) -> int:
    """An operand as float32, if it is a constant of wider integers than DequantizeLinear takes."""
    tensor = editor.subgraph.tensors[number]
    step = flatbuffer.step_of(tensor)
    if not step or tensor.type in flatbuffer.EIGHT_BIT or not flatbuffer.is_constant(editor.model, tensor):
        return number
    return editor.number_of((flatbuffer.values_of(editor.model, tensor) * step).astype(np.float32))


def _arithmetic(layer: RecurrentLayer, tensors: dict[str, Any]) -> dict[str, Any]:
    """The activation and the clips; and for the integer kernel, where it saturates and rounds."""
    cell_clip, projection_clip = (max(getattr(layer.options, name, 0.0), 0.0) for name in ("cellClip", "projClip"))
    if not layer.is_integer:
        return {"activation": layer.activation, "cell_clip": cell_clip, "projection_clip": projection_clip}
    *gates, hidden = (layer.subgraph.tensors[number] for number in layer.operator.intermediates)
    gate_steps = [flatbuffer.step_of(gate) if "n_f" in tensors else _GATE_STEP for gate in gates]
    return {
        "activation": "TANH",  # Whatever the options say.
        "cell_clip": min(cell_clip or np.inf, _LARGEST_INT16 * flatbuffer.step_of(tensors["c"])),
        "projection_clip": projection_clip,
        "gate_limit": _LARGEST_INT16 * _GATE_STEP,
        **{f"limit_{gate}": _LARGEST_INT16 * step for gate, step in zip("ifco", gate_steps, strict=True)},
        "cell": _grid(tensors["c"]),
        "hidden": _grid(hidden),
        "result": _grid(tensors["h"]),
    }


def _grid(tensor: Any) -> list[float]:
    """A quantised tensor's step, and the least and the most steps that it holds."""
    limits, zero = np.iinfo(flatbuffer.NUMPY_TYPES[tensor.type]), float(tensor.quantization.zeroPoint[0])
    return [flatbuffer.step_of(tensor), limits.min - zero, limits.max - zero]


def _hand_on(layer: RecurrentLayer, last_states: dict[int, int]) -> None:
    """Make what comes after the layer read its last states, since LiteRT writes those over the first."""
    subgraph = layer.subgraph
    for operator in subgraph.operators[subgraph.operators.index(layer.operator) + 1 :]:
        operator.inputs = [last_states.get(number, number) for number in operator.inputs]
    subgraph.outputs = [last_states.get(number, number) for number in subgraph.outputs]
