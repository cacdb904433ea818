"""The operators that pack and unpack a cuDNN layer's parameters, as plain ones that a CPU runs.

The parameters are one vector: the matrices of every layer and direction in turn, and then their biases likewise.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.reading.cudnn import GATE_COUNTS
from modelkiln.conversion.sources.tensorflow.graph.reading.variables import Weights
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    data_inputs,
    edited,
    make_constant,
    make_node,
    make_placeholder,
    node_name,
    port,
    tensor_name,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import PLAIN_ASSIGNMENTS, VARIABLES
from modelkiln.conversion.sources.tensorflow.graph.structure.splicing import rewrite_each

_PACKING = ("CudnnRNNCanonicalToParams", "CudnnRNNCanonicalToParamsV2")
_UNPACKING = ("CudnnRNNParamsToCanonical", "CudnnRNNParamsToCanonicalV2")
_INT32 = tf.int32.as_datatype_enum


def replace_parameter_operators(graph: Graph, weights: Weights) -> None:
    _restore_by_parts(graph, weights)
    rewrite_each(graph, _PACKING, _pack, only_reached=True)
    for node in graph:
        if node.op in (*_UNPACKING, "CudnnRNNParamsSize") and (shapes := _shapes_of_parts(graph, node)):
            if node.op in _UNPACKING:
                _unpack(graph.scope(), node, shapes)
            else:
                size = np.array([sum(map(math.prod, shapes))], tf.as_dtype(node.attr["S"].type).as_numpy_dtype)
                graph.put(make_constant(node.name, size, [f"^{node_name(node.input[0])}"]))


def _restore_by_parts(graph: Graph, weights: Weights) -> None:
    """Make each part a variable, where a checkpoint of tf.contrib holds only the parts that its saver packs."""
    for write in (node for node in graph if node.op in PLAIN_ASSIGNMENTS):
        variable, packed = (graph.producer(graph.origin(tensor)) for tensor in write.input[:2])
        if (
            variable.op not in VARIABLES
            or packed.op not in _PACKING
            or weights.has(weights.location(variable.name).key)
        ):
            continue
        users = [graph.nodes[name] for name in graph.ancestors([packed.name])]
        restored = {
            tensor for node in users for tensor in data_inputs(node) if graph.producer(tensor).op == "RestoreV2"
        }
        keys = {tensor: graph.constant(graph.producer(tensor).input[1]) for tensor in restored}
        parts = {tensor: each.flat[port(tensor)].decode() for tensor, each in keys.items() if each is not None}
        if not parts or not graph.nodes.keys().isdisjoint(parts.values()):
            continue
        dtype = packed.attr["T"].type
        for key in parts.values():
            graph.put(edited(make_placeholder(key, dtype, None), operator="VariableV2"))
        for node in users:
            graph.put(edited(node, [parts.get(tensor_name(tensor), tensor) for tensor in node.input]))
        for read in graph.consumers()[variable.name]:
            if read.op == "ReadVariableOp":
                graph.put(make_node(read.name, "Identity", read.input, T=dtype))
        graph.put(make_node(variable.name, "Identity", [packed.name], T=dtype))


def _shapes_of_parts(graph: Graph, node: Node) -> list[tuple[int, ...]]:
    """The shapes of the matrices and biases in order, or none if they are not known."""
    sizes = [graph.constant(tensor) for tensor in node.input[:3]]
    if any(size is None for size in sizes):
        return []
    layers, units, features = (size.item() for size in sizes if size is not None)
    if node.attr["input_mode"].s != b"linear_input" and features == units:  # The first layer then has no input matrix.
        return []
    gates, directions = GATE_COUNTS[node.attr["rnn_mode"].s], 1 + (node.attr["direction"].s == b"bidirectional")
    projected = node.attr["num_proj"].i if "num_proj" in node.attr else 0
    shapes: list[tuple[int, ...]] = []
    for width in [features] * directions + [(projected or units) * directions] * directions * (layers - 1):
        shapes += (
            [(units, width)] * gates + [(units, projected or units)] * gates + [(projected, units)] * bool(projected)
        )
    return shapes + [(units,)] * (2 * gates * directions * layers)


def _pack(scope: Scope, node: Node) -> None:
    dtype, flat = node.attr["T"].type, _constant(scope, node, "flat", [-1])
    tensors = [tensor for tensor in node.input[3:] if not tensor.startswith("^")]
    parts = [_reshaped(scope, node, number, tensor, flat) for number, tensor in enumerate(tensors)]
    joined = make_node(node.name, "ConcatV2", [*parts, _constant(scope, node, "axis", 0)], T=dtype, Tidx=_INT32)
    joined.attr["N"].i = len(parts)
    scope.nodes[node.name] = joined


def _unpack(scope: Scope, node: Node, shapes: Sequence[tuple[int, ...]]) -> None:
    dtype, sizes = node.attr["T"].type, _constant(scope, node, "sizes", list(map(math.prod, shapes)))
    operands = [node.input[3], sizes, _constant(scope, node, "axis", 0)]
    split = scope.nodes[f"{node.name}/split"] = make_node(
        f"{node.name}/split", "SplitV", operands, T=dtype, Tlen=_INT32
    )
    split.attr["num_split"].i = len(shapes)
    parts = [
        _reshaped(scope, node, number, f"{split.name}:{number}", _constant(scope, node, f"shape_{number}", shape))
        for number, shape in enumerate(shapes)
    ]
    scope.nodes[node.name] = make_node(node.name, "IdentityN", parts)
    scope.nodes[node.name].attr["T"].list.type.extend([dtype] * len(parts))


def _constant(scope: Scope, owner: Node, label: str, value: Any) -> str:
    # The control dependency puts it in the same TensorFlow 1 branch or loop as its owner.
    tie = [] if scope.in_function else [f"^{node_name(owner.input[0])}"]
    name = f"{owner.name}/{label}"
    scope.nodes[name] = make_constant(name, np.array(value, np.int32), tie)
    return name


def _reshaped(scope: Scope, owner: Node, number: int, tensor: str, shape: str) -> str:
    name = f"{owner.name}/part_{number}"
    scope.nodes[name] = make_node(name, "Reshape", [tensor, shape], T=owner.attr["T"].type, Tshape=_INT32)
    return name
