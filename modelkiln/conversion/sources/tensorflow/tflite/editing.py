"""Add tensors and operators to a TFLite model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers  # type: ignore[import-untyped]

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer

Operand = int | Array  # A tensor's number, or the values of a new constant.


def add_tensor(subgraph: Any, tensor: Any) -> int:
    subgraph.tensors.append(tensor)
    return len(subgraph.tensors) - 1


def fill(model: Any, tensor: Any, values: Array) -> None:
    """Make a tensor a constant."""
    model.buffers.append(schema.BufferT(np.frombuffer(values.tobytes(), np.uint8)))
    tensor.buffer, tensor.shape, tensor.shapeSignature = len(model.buffers) - 1, list(values.shape), None
    tensor.type = getattr(schema.TensorType, values.dtype.name.upper())


@dataclass(frozen=True)
class Editor:
    """An editor that inserts operators before the operator `place`, or else at the end."""

    model: Any
    subgraph: Any
    place: Any = None

    def tensor(self, dtype: int = schema.TensorType.FLOAT32, shape: Sequence[int] = ()) -> int:
        """Add a tensor. -1 stands for a free size."""
        stored = [abs(size) for size in shape]
        return add_tensor(self.subgraph, schema.TensorT(stored, dtype, shapeSignature=list(shape)))

    def tensor_like(self, tensor: Any, shape: Sequence[int] | None = None) -> int:
        """Add a tensor with another's type and quantisation, and by default its shape."""
        number = self.tensor(tensor.type, flatbuffer.sizes_of(tensor) if shape is None else shape)
        self.subgraph.tensors[number].quantization = tensor.quantization
        return number

    def number_of(self, operand: Operand) -> int:
        if not isinstance(operand, np.ndarray):
            return operand
        fill(self.model, constant := schema.TensorT(), operand)
        return add_tensor(self.subgraph, constant)

    def builtin(self, kind: str, *operands: Operand, options: Any = None, result: int | None = None) -> int:
        """Insert a built-in operator, and return its result. By default that is a new tensor of the first's type."""
        inputs = [self.number_of(operand) for operand in operands]
        result = self.tensor(self.subgraph.tensors[inputs[0]].type) if result is None else result
        operator = self._insert(getattr(schema.BuiltinOperator, kind), None, inputs, [result])
        if options:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        return result

    def custom(self, name: str, inputs: Sequence[int], outputs: Sequence[int], **attributes: Any) -> None:
        """Insert an operator that only our handler `TFL_<name>` knows. tf2onnx hands it the attributes."""
        operator = self._insert(schema.BuiltinOperator.CUSTOM, name.encode(), inputs, outputs)
        operator.customOptions = list(flexbuffers.Dumps(attributes))

    def after_place(self) -> "Editor":
        operators = self.subgraph.operators
        return Editor(self.model, self.subgraph, *operators[operators.index(self.place) + 1 :][:1])

    def remove_place(self) -> None:
        self.subgraph.operators.remove(self.place)

    def _insert(self, code: int, name: bytes | None, inputs: Sequence[int], outputs: Sequence[int]) -> Any:
        old_code = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        self.model.operatorCodes.append(schema.OperatorCodeT(old_code, name, builtinCode=code))
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, list(inputs), list(outputs))
        operators = self.subgraph.operators = self.subgraph.operators or []
        operators.insert(operators.index(self.place) if self.place else len(operators), operator)
        return operator
