"""Read and write a TFLite file, and look at its operators and tensors."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from modelkiln.contract.errors import gist
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.recognise.found import File

CONTROL = ("IF", "WHILE")
FLOAT32 = schema.TensorType.FLOAT32
EIGHT_BIT = (schema.TensorType.INT8, schema.TensorType.UINT8)
FLOATS = (schema.TensorType.FLOAT16, schema.TensorType.FLOAT32, schema.TensorType.FLOAT64)
TYPE_NAMES = {number: name for name, number in vars(schema.TensorType).items() if name.isupper()}
NUMPY_TYPES = {
    getattr(schema.TensorType, name.upper()): np.dtype(name)
    for name in ("float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64")
}


class Layer(NamedTuple):
    """An operator with its kind and its subgraph."""

    kind: str
    operator: Any
    subgraph: Any

    @property
    def name(self) -> str:
        return name_of(self.subgraph.tensors[self.operator.outputs[0]])[:80]


def read(file: File) -> Any:
    try:
        model = flatbuffer_utils.read_model_from_bytearray(bytearray(file.path.read_bytes()))
        list(operators_of(model))
    except (struct.error, ValueError, TypeError, IndexError, AttributeError) as error:
        raise file.damaged(gist(error)) from error
    return model


def serialised(model: Any) -> bytes:
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def write(model: Any, path: Path) -> Path:
    path.write_bytes(serialised(model))
    return path


def operators_of(model: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each operator's kind, with it and its subgraph."""
    for subgraph in model.subgraphs:
        for kind, operator in operators_in(model, subgraph):
            yield kind, operator, subgraph


def operators_in(model: Any, subgraph: Any) -> list[tuple[str, Any]]:
    """One subgraph's operators, each after its kind."""
    return [(_kind(model, operator), operator) for operator in subgraph.operators or ()]


def _kind(model: Any, operator: Any) -> str:
    custom = model.operatorCodes[operator.opcodeIndex].customCode
    return str(
        custom.decode(errors="replace") if custom else flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex)
    )


def main_operators(model: Any, kind: str) -> list[Any]:
    """The first subgraph's operators of one kind."""
    return [operator for each, operator in operators_in(model, model.subgraphs[0]) if each == kind]


def called_subgraphs(operator: Any) -> dict[str, int]:
    """The numbers of the subgraphs that an operator calls, by the option that holds each."""
    options = vars(operator.builtinOptions) if operator.builtinOptions else {}
    return {field: number for field, number in options.items() if field.endswith("SubgraphIndex")}


def bodies_of(model: Any, operator: Any) -> list[Any]:
    """The two branches of an IF, or the condition and then the body of a WHILE."""
    return [model.subgraphs[number] for number in called_subgraphs(operator).values()]


def numbers(vector: Any) -> list[int]:
    """A vector of integers as a list. A file may leave out one that is empty."""
    return [] if vector is None else [int(number) for number in vector]


def dtype_of(tensor: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(TYPE_NAMES[tensor.type].lower())
    return dtype


def sizes_of(tensor: Any) -> list[int]:
    """A tensor's shape, with -1 for a free size."""
    return numbers(tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature)


def name_of(tensor: Any) -> str:
    return str((tensor.name or b"").decode(errors="replace"))


def is_constant(model: Any, tensor: Any) -> bool:
    data = model.buffers[tensor.buffer].data
    return data is not None and len(data) > 0


def values_of(model: Any, tensor: Any) -> Array:
    """A constant's values as they are stored, in one row."""
    return np.frombuffer(bytes(model.buffers[tensor.buffer].data), NUMPY_TYPES[tensor.type])


def step_of(tensor: Any) -> float:
    """The size of an integer tensor's quantisation step, or 0 if it has none."""
    scales = tensor.quantization.scale if tensor.quantization and tensor.type not in FLOATS else None
    return 0 if scales is None else float(np.max(scales, initial=0))
