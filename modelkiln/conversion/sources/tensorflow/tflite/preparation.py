"""Put the exporter's copy of a TFLite model into the form that tf2onnx reads correctly."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer, hybrid, mediapipe
from modelkiln.conversion.sources.tensorflow.tflite.editing import fill
from modelkiln.conversion.sources.tensorflow.tflite.recurrent_preparation import separate_directions
from modelkiln.conversion.sources.tensorflow.tflite.stored_values import spell_out_sixteen_bits


def prepare_for_export(model: Any) -> None:
    """Edit the model for tf2onnx. It computes the same, except that activations are no longer rounded as it runs."""
    for subgraph in model.subgraphs:
        for tensor in subgraph.tensors:
            if tensor.sparsity:
                _densify(model, tensor)
            if tensor.quantization and (tensor.quantization.scale is None or tensor.type == schema.TensorType.FLOAT32):
                tensor.quantization = None
            if tensor.quantization and tensor.shape is None:  # A scalar, which tf2onnx would fail to dequantise.
                tensor.shape = []
    for kind, operator, subgraph in list(flatbuffer.operators_of(model)):
        if kind == "DENSIFY":
            subgraph.tensors[operator.outputs[0]].buffer = subgraph.tensors[operator.inputs[0]].buffer
            subgraph.operators.remove(operator)
        # tf2onnx would round with one range for the whole batch, where TFLite has one for each example.
        if hasattr(operator.builtinOptions, "asymmetricQuantizeInputs"):
            operator.builtinOptions.asymmetricQuantizeInputs = False
        if kind == "EMBEDDING_LOOKUP" and subgraph.tensors[operator.outputs[0]].type == schema.TensorType.FLOAT32:
            _make_weights_symmetric(subgraph.tensors[operator.inputs[1]])
    for weights in (weights for layer in hybrid.hybrid_layers(model) for weights in layer.weights.values()):
        _make_weights_symmetric(weights)
    separate_directions(model)
    mediapipe.decode_options(model)
    spell_out_sixteen_bits(model)
    _name_tensors_apart(model)


def _make_weights_symmetric(weights: Any) -> None:
    """Label a float layer's eight-bit weights as what they are. Old converters call them uint8, with a zero point."""
    if weights.type in flatbuffer.EIGHT_BIT and weights.quantization:
        weights.type, weights.quantization.zeroPoint = schema.TensorType.INT8, [0] * len(weights.quantization.scale)


def _name_tensors_apart(model: Any) -> None:
    """Give each tensor a name of its own. TFLite goes by number, and tf2onnx by name."""
    taken = {b""}
    for number, subgraph in enumerate(model.subgraphs):
        subgraph.name = subgraph.name or f"subgraph_{number}".encode()
        for index, tensor in enumerate(subgraph.tensors):
            name = flatbuffer.name_of(tensor)[:120].encode()
            tensor.name = name + f"_{number}_{index}".encode() if name in taken else name
            taken.add(tensor.name)


def _densify(model: Any, tensor: Any) -> None:
    """Expand a sparse tensor. It is stored level by level, each dense or compressed, with its blocks' axes last."""
    sparsity, shape = tensor.sparsity, list(tensor.shape)
    order, blocked = list(sparsity.traversalOrder), [] if sparsity.blockMap is None else list(sparsity.blockMap)
    positions: Any = np.zeros((1, 0), np.int64)
    for level in sparsity.dimMetadata:
        if level.format == schema.DimensionType.DENSE:
            counts, indices = level.denseSize, np.tile(np.arange(level.denseSize), len(positions))
        else:
            counts, indices = np.diff(np.asarray(level.arraySegments.values, np.int64)), level.arrayIndices.values
        positions = np.column_stack([np.repeat(positions, counts, axis=0), np.asarray(indices, np.int64)])
    coordinates = [positions[:, order.index(axis)] for axis in range(len(shape))]
    for number, axis in enumerate(blocked):
        at = order.index(len(shape) + number)
        coordinates[axis] = coordinates[axis] * sparsity.dimMetadata[at].denseSize + positions[:, at]
    dense = np.zeros(shape, flatbuffer.NUMPY_TYPES[tensor.type])
    dense[tuple(coordinates)] = flatbuffer.values_of(model, tensor)
    fill(model, tensor, dense)
    tensor.sparsity = None
