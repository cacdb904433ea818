"""Read and make single nodes."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import op_def_registry

from modelkiln.contract.report import Dimension
from modelkiln.conversion.core.tensors import Array

Node = Any  # A NodeDef. TensorFlow ships no type information.
Shape = list[Dimension] | None


def node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def port(reference: str) -> int:
    """The number of the output, from `node:1` in a graph or from `node:output:1` in a function."""
    return int(reference.rpartition(":")[2]) if ":" in reference else 0


def tensor_name(reference: str) -> str:
    return reference if ":" in reference else f"{reference}:0"


def data_inputs(node: Node) -> list[str]:
    return [tensor_name(reference) for reference in node.input if not reference.startswith("^")]


def control_inputs(node: Node) -> list[str]:
    return [reference for reference in node.input if reference.startswith("^")]


def called_functions(node: Node) -> list[str]:
    """Names that may be functions. An old-style call has the function's name as its operator."""
    functions = [function for _, value in sorted(node.attr.items()) for function in (value.func, *value.list.func)]
    return [node.op, *(function.name for function in functions if function.name)]


def definition(operator: str) -> Any:
    """The operator's OpDef, or None if this TensorFlow does not have it."""
    return op_def_registry.get(operator)


def output_types(node: Node) -> list[int]:
    return [dtype for output in getattr(definition(node.op), "output_arg", ()) for dtype in _types_of(node, output)]


def output_offsets(node: Node, functions: Mapping[str, Any]) -> dict[str, int]:
    """The number of the first tensor of each named output."""
    signature = functions[node.op].signature if node.op in functions else definition(node.op)
    outputs = getattr(signature, "output_arg", ())
    starts = accumulate((len(_types_of(node, output)) for output in outputs), initial=0)
    return {output.name: start for output, start in zip(outputs, starts, strict=False)}


def _types_of(node: Node, output: Any) -> list[int]:
    if output.type_list_attr:
        return list(node.attr[output.type_list_attr].list.type)
    count: int = node.attr[output.number_attr].i if output.number_attr else 1
    return [node.attr[output.type_attr].type if output.type_attr else output.type] * count


def shape_of(proto: Any) -> Shape:
    return None if proto.unknown_rank else [size.size if size.size >= 0 else None for size in proto.dim]


def make_node(name: str, operator: str, inputs: Sequence[str] = (), **types: int) -> Node:
    node = NodeDef(name=name, op=operator, input=inputs)
    for key, value in types.items():
        node.attr[key].type = value
    return node


def make_constant(name: str, value: Array, inputs: Sequence[str] = ()) -> Node:
    tensor = tf.make_tensor_proto(value)
    node = make_node(name, "Const", inputs, dtype=tensor.dtype)
    node.attr["value"].tensor.CopyFrom(tensor)
    return node


def make_placeholder(name: str, dtype: int, shape: Sequence[Dimension] | None) -> Node:
    node = make_node(name, "Placeholder", dtype=dtype)
    sizes = None if shape is None else [size if isinstance(size, int) else None for size in shape]
    node.attr["shape"].shape.CopyFrom(tf.TensorShape(sizes).as_proto())
    return node


def make_variable(name: str, like: Array, shape: tf.TensorShape) -> Node:
    node = make_placeholder(name, tf.as_dtype(like.dtype).as_datatype_enum, shape_of(shape.as_proto()))
    node.op = "VarHandleOp"
    return node


def edited(node: Node, inputs: Sequence[str] | None = None, operator: str | None = None) -> Node:
    copy = NodeDef()
    copy.CopyFrom(node)
    copy.op = operator or node.op
    if inputs is not None:
        copy.input[:] = inputs
    return copy
