"""Tell protocol buffers apart by their fields. They have no magic number, and the schemas come with frameworks."""

import re
from collections.abc import Iterator
from itertools import islice

from modelkiln.conversion.recognise.found import Kind

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_OPERATOR = re.compile(rb"[A-Za-z_][\w>]*")
_MAX_IR_VERSION = 64
_ONNX_GRAPH, _ONNX_FIELDS = 7, {1, 2, 3, 4, 5, 6, 7, 8, 14, 20, 25, 26}
_NODES_BODIES, _MOST_GRAPH_LEVELS = (1, 5, 6), 31  # An ONNX graph's nodes, their attributes, and the graph in one.
_CONSTANTS_TENSOR = (5, 2, 8)  # A node's attributes, their values, and the tensor in one.
_TENSORS_SIZES, _TENSOR_CONTENT, _FLOAT_VALUES = (2, 2), 4, 5
VARIABLE_OPERATORS = (b"Variable", b"VariableV2", b"VarHandleOp")

_Field = tuple[int, int | memoryview]


def protobuf_kind(data: memoryview) -> Kind:
    """The kind of protocol buffer that a file holds.

    A file that is cut short still gets its kind; parsing it for real then says that it is damaged.
    """
    head = dict(islice(_fields(data), 8))
    first = head.get(1)
    if isinstance(first, int) and 0 < first <= _MAX_IR_VERSION:
        if _is_meta_graph(head.get(2)):
            return Kind.SAVED_MODEL
        if isinstance(head.get(_ONNX_GRAPH), memoryview) and head.keys() <= _ONNX_FIELDS:
            return Kind.ONNX
        return Kind.OTHER
    if _is_meta_graph(data):
        return Kind.META_GRAPH
    if _is_graph(data):
        has_variables = any(_operator(node) in VARIABLE_OPERATORS for number, node in _fields(data) if number == 1)
        return Kind.BARE_GRAPH if has_variables else Kind.TFJS_OLD_GRAPH if _is_emptied(data) else Kind.FROZEN_GRAPH
    return Kind.PADDLE if _is_paddle_block(first) else Kind.OTHER


def has_too_deep_graphs(model: memoryview) -> bool:
    """Whether an ONNX model's branches and loops lie within more of their kind than a protocol buffer may hold."""
    graphs = list(_messages(model, _ONNX_GRAPH))
    for _ in range(_MOST_GRAPH_LEVELS):
        graphs = [body for graph in graphs for body in _messages(graph, *_NODES_BODIES)]
    return bool(graphs)


def _is_emptied(graph: memoryview) -> bool:
    """Whether its arrays have lost their values, as before TensorFlow.js 1.0. TensorFlow would read them as zeros.

    Single numbers may have kept theirs.
    """
    has_an_empty_array = False
    for node in (node for node in _messages(graph, 1) if _operator(node) == b"Const"):
        for tensor in _messages(node, *_CONSTANTS_TENSOR):
            fields = dict(_fields(tensor))
            if _TENSOR_CONTENT in fields or any(len(floats) > 4 for floats in _messages(tensor, _FLOAT_VALUES)):
                return False
            sizes = [dict(_fields(size)).get(1) for size in _messages(tensor, *_TENSORS_SIZES)]
            has_an_empty_array |= bool(sizes) and all(sizes) and max(fields) < _TENSOR_CONTENT
    return has_an_empty_array


def _messages(message: memoryview, number: int, *deeper: int) -> Iterator[memoryview]:
    """The messages that these field numbers lead to."""
    for own, value in _fields(message):
        if own == number and isinstance(value, memoryview):
            yield from _messages(value, *deeper) if deeper else [value]


def _is_paddle_block(message: int | memoryview | None) -> bool:
    """Whether it is a Paddle block. A program's first block has the index 0 and no parent, and then its variables."""
    return isinstance(message, memoryview) and re.match(rb"\x08\x00\x10(\xff{9}\x01|\x00)\x1a", message) is not None


def _is_meta_graph(message: int | memoryview | None) -> bool:
    return isinstance(message, memoryview) and _is_graph(dict(islice(_fields(message), 2)).get(2))


def _is_graph(message: int | memoryview | None) -> bool:
    return isinstance(message, memoryview) and bool(_operator(dict(islice(_fields(message), 1)).get(1)))


def _operator(node: int | memoryview | None) -> bytes | None:
    """A TensorFlow node begins with its name and its operator."""
    fields = dict(islice(_fields(node), 2)) if isinstance(node, memoryview) else {}
    name, operator = fields.get(1), fields.get(2)
    if isinstance(name, memoryview) and isinstance(operator, memoryview) and _OPERATOR.fullmatch(operator):
        return bytes(operator)
    return None


def _fields(data: memoryview) -> Iterator[_Field]:
    """Yields fields until the data ends or stops looking like a message."""
    position = 0
    while position < len(data):
        key, position = _varint(data, position)
        number, wire_type = key >> 3, key & 7
        if number == 0 or wire_type not in (_VARINT, _FIXED64, _BYTES, _FIXED32):
            return
        if wire_type in (_FIXED64, _FIXED32):
            position += 8 if wire_type == _FIXED64 else 4
            continue
        value, position = _varint(data, position)
        if wire_type == _VARINT:
            yield number, value
        else:
            yield number, data[position : position + value]
            position += value


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    return 0, len(data)
