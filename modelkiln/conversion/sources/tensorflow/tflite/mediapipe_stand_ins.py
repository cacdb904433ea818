"""Built-in operators that stand in for MediaPipe's in the original.

LiteRT has kernels for those only in XNNPACK, which takes no other size than the file's, no padded unpooling and no
windows that overlap, and numbers a window's places in its own way.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer, mediapipe
from modelkiln.conversion.sources.tensorflow.tflite.editing import Editor, Operand
from modelkiln.conversion.sources.tensorflow.tflite.mediapipe import MediaPipeLayer

_INT32 = schema.TensorType.INT32


def with_stand_ins(file: File, scratch: Path) -> File:
    """A copy of the file that LiteRT's built-in kernels can run."""
    model = flatbuffer.read(file)  # Afresh, so that it shares nothing with the exporter's copy.
    refused = [layer.operator for layer, _ in mediapipe.obstacles(model)]  # They are in other signatures.
    for layer in (layer for layer in mediapipe.mediapipe_layers(model) if layer.operator not in refused):
        editor = Editor(model, layer.subgraph, layer.operator)
        _STAND_INS[layer.kind](editor, layer)
        editor.remove_place()
    return replace(file, path=flatbuffer.write(model, scratch / "stand_ins.tflite"))


def _transposed_convolution(editor: Editor, layer: MediaPipeLayer) -> None:
    image, kernel, bias = layer.operator.inputs
    op, strides, window = editor.builtin, _sizes(1, *layer.strides, 1), _sizes(1, *layer.window, 1)
    last = op("SUB", _shape(editor, image), _sizes(1))
    # What the last window adds after its own start.
    tail: Operand = (
        op("MINIMUM", op("ADD", op("FLOOR_MOD", last, strides), _sizes(1)), window) if layer.pads else window
    )
    shape = op("ADD", op("MUL", last, strides), tail)
    stated = layer.stated_size()
    if stated and stated != _own_size(layer):
        shape = op("ADD", op("MUL", shape, _sizes(1, 0, 0, 0)), _sizes(0, *stated, 0))
    channels = layer.subgraph.tensors[kernel].shape[0]
    shape = op("ADD", op("MUL", shape, _sizes(1, 1, 1, 0)), _sizes(0, 0, 0, channels))
    options = schema.TransposeConvOptionsT(**_windows(layer))
    op("TRANSPOSE_CONV", shape, kernel, image, bias, options=options, result=layer.operator.outputs[0])


def _own_size(layer: MediaPipeLayer) -> list[int]:
    """The height and width that MediaPipe's kernel gives for the size of input that the file has."""
    last = np.array(layer.subgraph.tensors[layer.operator.inputs[0]].shape[1:3]) - 1
    tail = np.minimum(last % layer.strides + 1, layer.window) if layer.pads else layer.window
    return list(last * layer.strides + tail)


def _pooling(editor: Editor, layer: MediaPipeLayer) -> None:
    """Pool, and find the first largest value of each window. Its place counts row by row, and has 0.1 added."""
    op, (image,), (pooled, places) = editor.builtin, layer.operator.inputs, layer.operator.outputs
    height, width = layer.window
    window = {"filterHeight": height, "filterWidth": width, "fusedActivationFunction": layer.activation}
    op("MAX_POOL_2D", image, options=schema.Pool2DOptionsT(**_windows(layer), **window), result=pooled)

    count, channels = height * width, layer.subgraph.tensors[image].shape[-1]
    pickers = np.tile(np.eye(count, dtype=np.float32), channels).reshape(1, height, width, -1)
    options = schema.DepthwiseConv2DOptionsT(**_windows(layer), depthMultiplier=count)

    def patches(tensor: int) -> int:
        return op("DEPTHWISE_CONV_2D", tensor, pickers, np.zeros(count * channels, np.float32), options=options)

    ones = op("ADD", op("ZEROS_LIKE", image), np.ones(1, np.float32))
    is_inside = op("CAST", patches(ones), result=editor.tensor(schema.TensorType.BOOL))
    values = op("SELECT_V2", is_inside, patches(image), np.full(1, -np.inf, np.float32), result=editor.tensor())
    rows = op("RESHAPE", values, _sizes(-1, count))
    first = op("ARG_MAX", rows, _sizes(1), options=schema.ArgMaxOptionsT(_INT32), result=editor.tensor(_INT32))
    first = op("RESHAPE", op("CAST", first, result=editor.tensor()), _shape(editor, pooled))
    op("ADD", first, np.full(1, 0.1, np.float32), result=places)


def _unpooling(editor: Editor, layer: MediaPipeLayer) -> None:
    """Repeat each value over its window, and keep it at its own place."""
    op, (values, places), window = editor.builtin, layer.operator.inputs, _sizes(*layer.window)
    shape = _shape(editor, values)
    size = op("MUL", op("SLICE", shape, _sizes(1), _sizes(2)), window)
    options = schema.ResizeNearestNeighborOptionsT(halfPixelCenters=True)
    values, places = (op("RESIZE_NEAREST_NEIGHBOR", each, size, options=options) for each in (values, places))
    own_places = op("TILE", np.arange(window.prod(), dtype=np.float32).reshape(1, *window, 1), shape)
    is_its_place = op("EQUAL", op("FLOOR", places), own_places, result=editor.tensor(schema.TensorType.BOOL))
    op("SELECT_V2", is_its_place, values, np.zeros(1, np.float32), result=layer.operator.outputs[0])


def _windows(layer: MediaPipeLayer) -> dict[str, Any]:
    padding = schema.Padding.SAME if layer.pads else schema.Padding.VALID
    return {"padding": padding, "strideH": layer.strides[0], "strideW": layer.strides[1]}


def _shape(editor: Editor, tensor: int) -> int:
    return editor.builtin("SHAPE", tensor, options=schema.ShapeOptionsT(_INT32), result=editor.tensor(_INT32))


def _sizes(*sizes: int) -> Array:
    return np.array(sizes, np.int32)


_STAND_INS = {
    mediapipe.TRANSPOSED_CONVOLUTION: _transposed_convolution,
    mediapipe.POOLING: _pooling,
    mediapipe.UNPOOLING: _unpooling,
}
