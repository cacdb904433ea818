"""Read a TFLite file, and put it into the form that tf2onnx reads correctly."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from modelkiln.contract.errors import gist
from modelkiln.conversion.recognise.found import File

EIGHT_BIT = (schema.TensorType.INT8, schema.TensorType.UINT8)
FLOATS = (schema.TensorType.FLOAT16, schema.TensorType.FLOAT32, schema.TensorType.FLOAT64)
_NUMPY_TYPES = {schema.TensorType.FLOAT32: "f4", schema.TensorType.FLOAT16: "f2", schema.TensorType.INT8: "i1"}


def read(file: File) -> Any:
    try:
        model = flatbuffer_utils.read_model_from_bytearray(bytearray(file.path.read_bytes()))
        list(operators_of(model))
    except (struct.error, ValueError, TypeError, IndexError, AttributeError) as error:
        raise file.damaged(gist(error)) from error
    return model


def write(model: Any, path: Path) -> Path:
    path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(model))
    return path


def operators_of(model: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each operator's kind, with it and its subgraph."""
    for subgraph in model.subgraphs:
        for operator in subgraph.operators or ():
            custom = model.operatorCodes[operator.opcodeIndex].customCode
            kind = (
                custom.decode(errors="replace")
                if custom
                else flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex)
            )
            yield str(kind), operator, subgraph


def name_of(tensor: Any) -> str:
    return str((tensor.name or b"").decode(errors="replace"))


def prepare_for_export(model: Any) -> None:
    """Edit the model for tf2onnx. It computes the same, except that activations are no longer rounded as it runs."""
    _name_tensors_apart(model)
    for subgraph in model.subgraphs:
        for tensor in subgraph.tensors:
            if tensor.sparsity:
                _densify(model, tensor)
            if tensor.quantization and (tensor.quantization.scale is None or tensor.type == schema.TensorType.FLOAT32):
                tensor.quantization = None
    for kind, operator, subgraph in list(operators_of(model)):
        if kind == "DENSIFY":
            subgraph.tensors[operator.outputs[0]].buffer = subgraph.tensors[operator.inputs[0]].buffer
            subgraph.operators.remove(operator)
        # tf2onnx would round with one range for the whole batch, where TFLite has one for each example.
        if hasattr(operator.builtinOptions, "asymmetricQuantizeInputs"):
            operator.builtinOptions.asymmetricQuantizeInputs = False


def _name_tensors_apart(model: Any) -> None:
    """Give each tensor a name of its own. TFLite goes by number, and tf2onnx by name."""
    taken = {b""}
    for number, subgraph in enumerate(model.subgraphs):
        subgraph.name = subgraph.name or f"subgraph_{number}".encode()
        for index, tensor in enumerate(subgraph.tensors):
            name = name_of(tensor)[:120].encode()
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
    dense = np.zeros(shape, _NUMPY_TYPES[tensor.type])
    dense[tuple(coordinates)] = np.frombuffer(bytes(model.buffers[tensor.buffer].data), dense.dtype)
    buffer = schema.BufferT()
    buffer.data = np.frombuffer(dense.tobytes(), np.uint8)
    model.buffers.append(buffer)
    tensor.buffer, tensor.sparsity = len(model.buffers) - 1, None
