"""The reference for dynamic-range quantisation, in which layers have eight-bit weights and float activations.

LiteRT's hybrid kernels round those activations to eight bits as they run, and ONNX does not. So the reference is a
twin of the file, in which LiteRT's own DEQUANTIZE operator expands the weights for its float kernels.
"""

import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer, recurrent
from modelkiln.conversion.sources.tensorflow.tflite.editing import Editor, add_tensor

# The position of each kind's activations.
ACTIVATIONS_AT = {
    **dict.fromkeys(("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", *recurrent.KINDS), 0),
    "TRANSPOSE_CONV": 2,
}


class Layer(flatbuffer.Layer):
    """An operator for which LiteRT has a hybrid kernel."""

    @property
    def weights(self) -> dict[int, Any]:
        """Its eight-bit weights, by their position among its inputs."""
        inputs = {at: self.subgraph.tensors[number] for at, number in enumerate(self.operator.inputs) if number >= 0}
        positions = inputs if self.kind in recurrent.KINDS else [1]
        return {at: inputs[at] for at in positions if inputs[at].type in flatbuffer.EIGHT_BIT}

    @property
    def activations(self) -> Any:
        return self.subgraph.tensors[self.operator.inputs[ACTIVATIONS_AT[self.kind]]]


def hybrid_layers(model: Any) -> list[Layer]:
    layers = (Layer(*entry) for entry in flatbuffer.operators_of(model) if entry[0] in ACTIVATIONS_AT)
    return [layer for layer in layers if layer.activations.type == flatbuffer.FLOAT32 and layer.weights]


def dequantise_weights(model: Any) -> None:
    """Turn the model into its twin."""
    for layer in hybrid_layers(model):
        editor, inputs = Editor(model, layer.subgraph, layer.operator), list(layer.operator.inputs)
        for position, weights in layer.weights.items():
            # The hybrid kernels read even uint8 weights as int8, and know no zero point.
            signed = copy.copy(weights)
            signed.type, signed.quantization = schema.TensorType.INT8, copy.copy(signed.quantization)
            signed.quantization.zeroPoint = np.zeros(len(signed.quantization.scale), np.int64)
            number = add_tensor(layer.subgraph, signed)
            if signed.sparsity:
                number = editor.builtin("DENSIFY", number, result=editor.tensor(signed.type, signed.shape))
                layer.subgraph.tensors[number].quantization = signed.quantization
            inputs[position] = editor.builtin("DEQUANTIZE", number, result=editor.tensor(shape=signed.shape))
        layer.operator.inputs = inputs
