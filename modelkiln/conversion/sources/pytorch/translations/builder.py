"""The interface that a translation builds ONNX nodes with, whichever exporter has called it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import onnx_ir as ir
import torch

_PREDICATES = {"Equal", "Greater", "IsInf", "IsNaN", "Less"}
END = 2**63 - 1
DTYPES = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.DOUBLE: torch.float64,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.INT64: torch.int64,
    ir.DataType.INT32: torch.int32,
    ir.DataType.INT16: torch.int16,
    ir.DataType.INT8: torch.int8,
    ir.DataType.UINT8: torch.uint8,
    ir.DataType.BOOL: torch.bool,
    ir.DataType.BFLOAT16: torch.bfloat16,
}

Sizes = Sequence[int | None]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# By operator. Each takes a builder and then the arguments in the order of the operator's schema.
FOR_TORCHSCRIPT: dict[str, Callable[..., Any]] = {}
FOR_EXPORT: dict[str, Callable[..., Any]] = {}


def translates(
    *operators: str, only_torchscript: bool = False, only_export: bool = False
) -> Callable[[_Function], _Function]:
    """List a translation. `name.overload` limits it to that overload in torch.export.

    An operator from outside `aten` is written with its library, as in `torchvision::nms`.
    """

    def add(function: _Function) -> _Function:
        FOR_TORCHSCRIPT.update({operator.partition(".")[0]: function for operator in operators if not only_export})
        FOR_EXPORT.update({operator: function for operator in operators if not only_torchscript})
        return function

    return add


def qualified(operator: str) -> str:
    return operator if "::" in operator else f"aten::{operator}"


class Unknown(Exception):
    """The exporter has lost a type or a rank that a translation needs, so its own translation is used."""


class Untranslatable(Exception):
    """ONNX has no right form for an operator with these arguments."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """An ONNX value. Python's operators add nodes, and take numbers as constants of its type."""

    op: "Builder"
    raw: Any
    known_dtype: torch.dtype | None
    known_sizes: Sizes | None = None

    @property
    def dtype(self) -> torch.dtype:
        if self.known_dtype is None:
            raise Unknown
        return self.known_dtype

    @property
    def sizes(self) -> Sizes:
        if self.known_sizes is None:
            raise Unknown
        return self.known_sizes

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def to(self, dtype: torch.dtype) -> "Tensor":
        if dtype == self.known_dtype:
            return self
        cast = self.op.node("Cast", [self.raw], {"to": int(ir.tensor(torch.empty(0, dtype=dtype)).dtype)})
        return Tensor(self.op, cast, dtype, self.known_sizes)

    def size(self, axis: int) -> "Tensor":
        return self.op("Gather", self.op("Shape", self), self.op.constant(axis, torch.int64))

    def sliced(self, axis: int, start: "int | Tensor", end: "int | Tensor" = END) -> "Tensor":
        return self.op("Slice", self, self.op.vector(start), self.op.vector(end), [axis])

    def unsqueezed(self, *axes: int) -> "Tensor":
        if not axes:
            return self
        return self.op("Unsqueeze", self, list(axes)) if self.op.opset >= 13 else self.op("Unsqueeze", self, axes=axes)

    def reduced(self, operator: str, axes: Sequence[int], keep: bool = False) -> "Tensor":
        if self.op.opset >= (13 if operator == "ReduceSum" else 18):
            return self.op(operator, self, list(axes), keepdims=int(keep))
        return self.op(operator, self, axes=list(axes), keepdims=int(keep))

    def equals(self, other: Any) -> "Tensor":
        return self.op("Equal", self, other)

    def __add__(self, other: Any) -> "Tensor":
        return self.op("Add", self, other)

    def __sub__(self, other: Any) -> "Tensor":
        return self.op("Sub", self, other)

    def __mul__(self, other: Any) -> "Tensor":
        return self.op("Mul", self, other)

    def __truediv__(self, other: Any) -> "Tensor":
        return self.op("Div", self, other)

    def __neg__(self) -> "Tensor":
        return self.op("Neg", self)

    def __abs__(self) -> "Tensor":
        return self.op("Abs", self)

    def __lt__(self, other: Any) -> "Tensor":
        return self.op("Less", self, other)

    def __gt__(self, other: Any) -> "Tensor":
        return self.op("Greater", self, other)

    def __and__(self, other: "Tensor") -> "Tensor":
        return self.op("And", self, other)

    def __or__(self, other: "Tensor") -> "Tensor":
        return self.op("Or", self, other)

    def __xor__(self, other: "Tensor") -> "Tensor":
        return self.op("Xor", self, other)

    def __invert__(self) -> "Tensor":
        return self.op("Not", self)


class Builder(ABC):
    """A maker of the ONNX nodes for one call of a PyTorch operator."""

    opset: int

    @abstractmethod
    def node(self, operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        """Add a node, from and to the exporter's own values."""

    @abstractmethod
    def top(self, x: Any, count: Any, axis: int, is_largest: bool) -> Any:
        """Add a TopK node, and return the exporter's own two values."""

    @abstractmethod
    def literal(self, content: torch.Tensor) -> Any:
        """Add a constant, and return the exporter's own value."""

    @abstractmethod
    def stock(self, changed: Mapping[int, Any] | None = None) -> Any:
        """The exporter's own translation of the call, with the arguments at some positions changed."""

    @abstractmethod
    def dtype_for(self, code: int) -> torch.dtype:
        """The type that an argument stands for. Each exporter numbers types in its own way."""

    @abstractmethod
    def operand_of(self, tensor: Tensor, *operators: str) -> Tensor | None:
        """The first input of the node that makes a tensor, if that node is one of these ONNX operators."""

    @abstractmethod
    def custom(
        self, domain: str, operator: str, inputs: Sequence[Tensor], attributes: Mapping[str, Any], sizes: Sizes | None
    ) -> Tensor:
        """Add a node that is not ONNX's own. Its result has these sizes and the first input's type."""

    def inferred(self, tensor: Tensor) -> Tensor:
        """A new node's result with the sizes that the exporter has inferred, if it infers any as it goes."""
        return tensor

    def with_rank(self, tensor: Tensor, rank: int) -> Tensor:
        """Tell the exporter a rank that it cannot infer."""
        return tensor

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> Tensor:
        """Add a node. A number among the operands takes the type of the data, and a list stands for int64."""
        data = [each for each in operands[operator == "Where" :] if isinstance(each, Tensor)]
        dtype = torch.int64 if operator == "Shape" or not data else data[0].dtype
        inputs = [
            each if each is None or isinstance(each, Tensor) else self._constant_operand(each, dtype)
            for each in operands
        ]
        raw = self.node(operator, [each and each.raw for each in inputs], attributes)
        return Tensor(self, raw, torch.bool if operator in _PREDICATES else dtype)

    def _constant_operand(self, content: Any, dtype: torch.dtype) -> Tensor:
        return self.constant(content, torch.int64 if isinstance(content, list) else dtype)

    def constant(self, content: Any, dtype: torch.dtype) -> Tensor:
        tensor = torch.tensor(content, dtype=dtype)
        return Tensor(self, self.literal(tensor), dtype, tensor.shape)

    def typed(self, operand: Any, dtype: torch.dtype) -> Tensor:
        return operand.to(dtype) if isinstance(operand, Tensor) else self.constant(operand, dtype)

    def vector(self, *entries: int | Tensor) -> Tensor:
        """Sizes, some of them computed, as one tensor."""
        if not any(isinstance(entry, Tensor) for entry in entries):
            return self.constant(list(entries), torch.int64)
        return self("Concat", *(self("Reshape", self.typed(entry, torch.int64), [1]) for entry in entries), axis=0)

    def count_to(self, end: int | Tensor) -> Tensor:
        return self("Range", 0, self.typed(end, torch.int64), 1)

    def promoted(self, one: Any, other: Any, *, to_real: bool = False) -> tuple[Tensor, Tensor]:
        """Two operands in the type that PyTorch computes with."""

        def stand_in(operand: Any) -> Any:
            if not isinstance(operand, Tensor):
                return operand
            return torch.empty([] if operand.known_sizes is not None and not operand.rank else [1], dtype=operand.dtype)

        dtype = torch.result_type(stand_in(one), stand_in(other))
        dtype = torch.float32 if to_real and not dtype.is_floating_point else dtype
        return self.typed(one, dtype), self.typed(other, dtype)

    def real(self, operand: Any) -> Tensor:
        is_real = isinstance(operand, Tensor) and operand.dtype.is_floating_point
        return self.typed(operand, operand.dtype if is_real else torch.float32)

    def refuse(self, why: str) -> NoReturn:
        raise Untranslatable(why)
