"""The node that a repair works on, and a short way to write the ONNX nodes that replace it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from tf2onnx import utils

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.reading.tables import Table

Repair = Callable[["Site"], None]
HANDLERS: dict[str, Repair] = {}

Operand = str | Array | np.generic
ALLOW_ZERO_SINCE, SCATTER_SUMS_SINCE = 14, 16


def repairs(*operators: str) -> Callable[[Repair], Repair]:
    def register(repair: Repair) -> Repair:
        HANDLERS.update(dict.fromkeys(operators, repair))
        return repair

    return register


class Site:
    """One node that a handler is converting, with the means to read it and to build its replacement."""

    def __init__(
        self, graph: Any, node: Any, operator: str, stock: Mapping[str, Any], tables: Mapping[str, Table]
    ) -> None:
        self.graph, self.node, self.operator, self.tables = graph, node, operator, tables
        self.inputs: list[str] = list(node.input)
        self.opset: int = graph.opset
        self._stock = stock

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.node.get_attr_value(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def dtype(self, tensor: str) -> np.dtype[Any]:
        return onnx.helper.tensor_dtype_to_np_dtype(self.graph.get_dtype(tensor))

    def shape(self, tensor: str) -> list[int] | None:
        """-1 stands for a size that is not known."""
        shape: list[int] | None = self.graph.get_shape(tensor)
        return shape

    def sizes(self, tensor: str) -> list[int]:
        if (shape := self.shape(tensor)) is None:
            raise ValueError(f"the rank of {tensor} is not known")
        return shape

    def rank(self, tensor: str) -> int:
        return len(self.sizes(tensor))

    @property
    def channels_first(self) -> bool:
        return bool(self.attribute("data_format", "").startswith("NC"))

    def spatial(self, name: str) -> list[int]:
        """An attribute's entries for the axes other than the batch and the channels."""
        entries = list(self.attribute(name))
        return entries[2:] if self.channels_first else entries[1:-1]

    def to_channels_first(self, tensor: str, axes: int) -> str:
        return tensor if self.channels_first else self.op("Transpose", tensor, perm=[0, axes + 1, *range(1, axes + 1)])

    def to_own_layout(self, tensor: str, axes: int) -> str:
        return tensor if self.channels_first else self.op("Transpose", tensor, perm=[0, *range(2, axes + 2), 1])

    def number(self, value: float) -> Array:
        """A constant of the first input's type."""
        return np.array(value, self.dtype(self.inputs[0]))

    def required_constant(self, tensor: str) -> Array:
        if (value := self.constant(tensor)) is None:
            raise ValueError(f"{tensor} must be a constant")
        return value

    def producer(self, tensor: str) -> Any:
        """The node that makes a tensor. It is an ONNX node already, as nodes are converted in the order computed."""
        return self.graph.get_node_by_output(tensor)

    def constant(self, tensor: str) -> Array | None:
        producer = self.producer(tensor)
        return np.asarray(producer.get_tensor_value(as_list=False)) if producer and producer.is_const() else None

    def op(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        """Adds an ONNX node, and returns its result."""
        inputs = [operand if isinstance(operand, str) else self._make_constant(operand) for operand in operands]
        domain = "ai.onnx.ml" if onnx.defs.has(operator, "ai.onnx.ml") else ""
        return str(
            self.graph.make_node(operator, inputs, attributes, op_name_scope=self.node.name, domain=domain).output[0]
        )

    def cast(self, tensor: str, dtype: Any) -> str:
        wanted = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return tensor if self.graph.get_dtype(tensor) == wanted else self.op("Cast", tensor, to=wanted)

    def where(self, condition: str, first: str, second: str, dtype: np.dtype[Any]) -> str:
        """Add a Where of any type. ONNX Runtime's Where takes no booleans and few small integers."""
        if dtype.kind in "biu" and dtype.itemsize < 4:
            return self.cast(
                self.op("Where", condition, self.cast(first, np.int32), self.cast(second, np.int32)), dtype
            )
        return self.op("Where", condition, first, second)

    def with_axes(self, operator: str, tensor: str, axes: Sequence[int], **attributes: Any) -> str:
        """Add one of the operators whose axes moved from an attribute to an input."""
        moved_at = 13 if operator in ("Squeeze", "Unsqueeze", "ReduceSum") else 18
        if self.opset >= moved_at:
            return self.op(operator, tensor, np.array(axes, np.int64), **attributes)
        return self.op(operator, tensor, axes=list(axes), **attributes)

    def reshaped(self, tensor: str, sizes: Operand) -> str:
        """Add a Reshape to which a size of 0 means none, as far as the opset can say that."""
        return self.op("Reshape", tensor, sizes, **({"allowzero": 1} if self.opset >= ALLOW_ZERO_SINCE else {}))

    def _make_constant(self, value: Array | np.generic) -> str:
        return str(self.graph.make_const(utils.make_name(f"{self.node.name}/constant"), np.asarray(value)).output[0])

    def becomes(self, *results: Operand) -> None:
        """Replaces the node. Its outputs keep their names, types and shapes."""
        graph, node = self.graph, self.node
        known = [(name, graph.get_shape(name), graph.get_dtype(name)) for name in node.output]
        graph.remove_node(node.name)
        for result, (name, shape, dtype) in zip(results, known, strict=False):
            source = result if isinstance(result, str) else self._make_constant(result)
            graph.make_node(
                "Identity", [source], outputs=[name], op_name_scope=node.name, shapes=[shape], dtypes=[dtype]
            )

    def as_operator(self, operator: str, operands: Sequence[Operand], **attributes: Any) -> "Site":
        """Replaces the node with another TensorFlow operator, which is still to be converted."""
        inputs = [operand if isinstance(operand, str) else self._make_constant(operand) for operand in operands]
        result = self.node.output[0]
        known = {"shapes": [self.shape(result)], "dtypes": [self.graph.get_dtype(result)]}
        node = self.graph.make_node(operator, inputs, attributes, op_name_scope=self.node.name, **known)
        self.becomes(node.output[0])
        return Site(self.graph, node, operator, self._stock, self.tables)

    def stock_op(self, operator: str, *operands: Operand, shape: list[int] | None = None, **attributes: Any) -> str:
        """Adds a TensorFlow operator of this node's result type as tf2onnx converts it, and returns its result."""
        inputs = [operand if isinstance(operand, str) else self._make_constant(operand) for operand in operands]
        known = {"shapes": [shape], "dtypes": [self.graph.get_dtype(self.node.output[0])]}
        node = self.graph.make_node(operator, inputs, attributes, op_name_scope=self.node.name, **known)
        result = self.graph.make_node("Identity", node.output, op_name_scope=self.node.name, **known)
        Site(self.graph, node, operator, self._stock, self.tables).as_stock()
        return str(result.output[0])

    def replace_input(self, position: int, tensor: str) -> None:
        self.graph.replace_input(self.node, self.inputs[position], tensor, position)
        self.inputs[position] = tensor

    def as_stock(self) -> None:
        """Hands the node to tf2onnx's own handler."""
        convert, arguments = self._stock[self.operator]
        self.node.type = arguments.get("onnx_op", self.operator)
        convert(self.graph, self.node, **arguments | {"tf_op": self.operator}, initialized_tables={}, dequantize=False)
