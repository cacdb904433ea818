"""MediaPipe's custom operators: their options, which are C structures, and the forms that have no meaning."""

import struct
from collections.abc import Iterator
from typing import Any

from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer
from modelkiln.conversion.sources.tensorflow.tflite.editing import Editor

TRANSPOSED_CONVOLUTION, POOLING, UNPOOLING = "Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D"
# The number of operands, and that of the integers which the options begin with.
_FORMS = {TRANSPOSED_CONVOLUTION: (3, 3), POOLING: (1, 6), UNPOOLING: (2, 6)}
KINDS = frozenset(_FORMS)
_SAME, _VALID = 1, 2


class MediaPipeLayer(flatbuffer.Layer):
    """One custom operator. Its pairs of sizes have the height first, although the file has the width first."""

    @property
    def options(self) -> tuple[int, ...]:
        """The padding, the strides, and for pooling the window and the activation. Empty if there are too few."""
        stored = b"" if self.operator.customOptions is None else bytes(self.operator.customOptions)
        layout = struct.Struct(f"<{_FORMS[self.kind][1]}i")
        return layout.unpack_from(stored) if len(stored) >= layout.size else ()

    @property
    def pads(self) -> bool:
        return self.options[0] == _SAME

    @property
    def strides(self) -> list[int]:
        return [self.options[2], self.options[1]]

    @property
    def window(self) -> list[int]:
        if self.kind == TRANSPOSED_CONVOLUTION:
            return flatbuffer.sizes_of(self.subgraph.tensors[self.operator.inputs[1]])[1:3]
        return [self.options[4], self.options[3]]

    @property
    def activation(self) -> int:
        """Pooling's fused activation, numbered as in TFLite's schema. The other two operators apply none."""
        return self.options[5] if self.kind == POOLING else 0

    def stated_size(self) -> list[int] | None:
        """The height and width of a transposed convolution's result, if the file fixes ones that fit its input.

        MediaPipe's own kernel works them out, and XNNPACK's takes these. They can differ where the input's are odd.
        """
        before, after = (
            flatbuffer.sizes_of(self.subgraph.tensors[side[0]])[1:3]
            for side in (self.operator.inputs, self.operator.outputs)
        )
        if len(before) + len(after) != 4 or min(*before, *after) < 1:
            return None
        axes = zip(before, after, self.window, self.strides, strict=True)
        fits = all((new - (1 if self.pads else window)) // stride == old - 1 for old, new, window, stride in axes)
        return after if fits else None


def mediapipe_layers(model: Any) -> list[MediaPipeLayer]:
    return [MediaPipeLayer(*entry) for entry in flatbuffer.operators_of(model) if entry[0] in KINDS]


def obstacles(model: Any) -> Iterator[tuple[MediaPipeLayer, str]]:
    """Each layer that cannot be converted, with the reason."""
    for layer in mediapipe_layers(model):
        operator = layer.operator
        types = {layer.subgraph.tensors[number].type for number in (*operator.inputs, *operator.outputs)}
        counts = len(operator.inputs), len(operator.outputs)
        if counts != (_FORMS[layer.kind][0], 1 + (layer.kind == POOLING)) or types != {flatbuffer.FLOAT32}:
            yield layer, "its operands are not the float32 tensors that MediaPipe's operator of this name takes"
        elif not layer.options or layer.options[0] not in (_SAME, _VALID) or min(*layer.strides, *layer.window) < 1:
            yield layer, "its options are not those of MediaPipe's operator of this name"
        elif layer.kind == UNPOOLING and layer.strides != layer.window:
            yield layer, "its strides differ from its window, so MediaPipe overwrites values or writes out of bounds"


def decode_options(model: Any) -> None:
    """Give each of the exporter's operators attributes that tf2onnx can read."""
    for layer in mediapipe_layers(model):
        editor = Editor(model, layer.subgraph, layer.operator)
        size = layer.stated_size() if layer.kind == TRANSPOSED_CONVOLUTION else None
        # Under its own name, XNNPACK would read these as a C structure when tf2onnx opens the file.
        editor.custom(
            f"MediaPipe{layer.kind}",
            layer.operator.inputs,
            layer.operator.outputs,
            is_padded=layer.pads,
            strides=layer.strides,
            window=layer.window,
            activation=layer.activation,
            **{"stated_size": size} if size else {},
        )
        editor.remove_place()
