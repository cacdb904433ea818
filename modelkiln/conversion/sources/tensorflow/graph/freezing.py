"""Turn variables into constants, through branches, loops and functions."""

from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from modelkiln.conversion.sources.interface import Array
from modelkiln.conversion.sources.tensorflow.graph.inlining import inlined
from modelkiln.conversion.sources.tensorflow.graph.nodes import (
    Node,
    called_functions,
    control_inputs,
    edited,
    make_constant,
    make_node,
    node_name,
    port,
)
from modelkiln.conversion.sources.tensorflow.graph.operators import CALLS, IFS, SWITCHES, WHILES, writes_variable
from modelkiln.conversion.sources.tensorflow.graph.reading import mend_references
from modelkiln.conversion.sources.tensorflow.graph.state import stateful_model
from modelkiln.conversion.sources.tensorflow.graph.view import Graph

_CARRIERS = {"Identity", "Switch", "Enter", "Exit", "Merge", "NextIteration"}


def inference_part(graph: Graph, outputs: Collection[str]) -> Graph:
    """Only what computes the outputs' values, with calls inlined."""
    graph = graph.copy()
    drop_side_effects(graph)
    graph = inlined(graph, outputs)
    drop_side_effects(graph)  # Inlining brings those of the functions.
    return graph.pruned(outputs)


def freeze(graph: Graph, values: Mapping[str, Array]) -> None:
    """`values` has an array for each variable node."""
    handles = {(name, 0): value for name, value in values.items() if graph.nodes[name].op == "VarHandleOp"}
    for name, value in values.items():
        graph.put(make_constant(name, value))
    mend_references(graph)
    _follow_handles(graph, graph.nodes, handles, in_function=False)


def _follow_handles(
    graph: Graph, nodes: MutableMapping[str, Node], handles: dict[tuple[str, int], Array], *, in_function: bool
) -> None:
    """Make every user of a variable's handle take the value instead. `handles` grows as they are passed on."""
    done: set[tuple[str, int]] = set()
    while True:
        uses = [
            (node.name, position, handles[node_name(reference), port(reference)])
            for node in nodes.values()
            for position, reference in enumerate(node.input)
            if not reference.startswith("^")
            and (node_name(reference), port(reference)) in handles
            and (node.name, position) not in done
        ]
        if not uses:
            return
        for name, position, value in uses:
            done.add((name, position))
            for output in _take_value(graph, nodes, name, position, value, in_function):
                handles[name, output] = value


def _take_value(
    graph: Graph, nodes: MutableMapping[str, Node], name: str, position: int, value: Array, in_function: bool
) -> list[int]:
    """Rewrites one node, and returns those of its outputs that were handles too."""
    node = nodes[name] = edited(nodes[name])
    dtype = tf.as_dtype(value.dtype).as_datatype_enum
    if node.op == "ReadVariableOp":
        nodes[name] = make_node(name, "Identity", node.input, T=dtype)
    elif node.op == "VariableShape":
        nodes[name] = make_node(name, "Shape", node.input, T=dtype, out_type=node.attr["out_type"].type)
    elif node.op == "ResourceGatherNd":
        nodes[name] = make_node(name, "GatherNd", node.input, Tparams=dtype, Tindices=node.attr["Tindices"].type)
    elif node.op == "ResourceGather":
        _gather_by_value(nodes, node, dtype, in_function)
    elif node.op in _CARRIERS:
        node.attr["T"].type = dtype
        return [0, 1] if node.op in SWITCHES else [0]
    elif node.op in ("IdentityN", *WHILES):
        node.attr["T"].list.type[position] = dtype
        if node.op in WHILES:
            for shape in node.attr["output_shapes"].list.shape[position : position + 1]:
                shape.CopyFrom(tf.TensorShape(value.shape).as_proto())
            _freeze_argument(graph, node, position, value)
        return [position]
    elif node.op in (*CALLS, *IFS, "Case", "StatelessCase"):
        argument = position if node.op in CALLS else position - 1
        node.attr["Tin"].list.type[argument] = dtype
        _freeze_argument(graph, node, argument, value)
    elif writes_variable(node.op):
        raise stateful_model([f"what {name} writes"])
    if "_read_only_resource_inputs" in nodes[name].attr:
        del nodes[name].attr["_read_only_resource_inputs"]
    return []


def _gather_by_value(nodes: MutableMapping[str, Node], node: Node, dtype: int, in_function: bool) -> None:
    batch_dims = node.attr["batch_dims"].i
    axis = make_constant(f"{node.name}/frozen_axis", np.array(batch_dims, np.int32))
    inputs = [*node.input[:2], f"{axis.name}:output:0" if in_function else axis.name, *control_inputs(node)]
    types = {"Tparams": dtype, "Tindices": node.attr["Tindices"].type, "Taxis": axis.attr["dtype"].type}
    if not in_function:
        axis.input.append(f"^{node_name(node.input[1])}")  # Puts it in the same branch or loop as the indices.
    nodes[axis.name], nodes[node.name] = axis, make_node(node.name, "GatherV2", inputs, **types)
    nodes[node.name].attr["batch_dims"].i = batch_dims


def _freeze_argument(graph: Graph, caller: Node, position: int, value: Array) -> None:
    for name in called_functions(caller):
        if name in graph.functions and graph.functions[name].signature.input_arg[position].type == tf.resource:
            function = graph.functions[name] = _copy_of(graph.functions[name])
            argument = function.signature.input_arg[position]
            _retype(argument, value)
            function.arg_attr.pop(position, None)
            function.attr.pop("_input_shapes", None)
            nodes, handles = {node.name: node for node in function.node_def}, {(argument.name, 0): value}
            _follow_handles(graph, nodes, handles, in_function=True)
            # Inside a function a tensor goes by its output's name, which differs between a read and an identity.
            renamed = {f"{node.name}:value:0": f"{node.name}:output:0" for node in nodes.values() if node.op == "Identity"}
            body = [edited(node, [renamed.get(name, name) for name in node.input]) for node in nodes.values()]
            function.ret.update({key: renamed[name] for key, name in function.ret.items() if name in renamed})
            del function.node_def[:]
            function.node_def.extend(body)
            for result in function.signature.output_arg:
                if (node_name(function.ret[result.name]), port(function.ret[result.name])) in handles:
                    _retype(result, value)


def _copy_of(function: Any) -> Any:
    copy = FunctionDef()
    copy.CopyFrom(function)
    return copy


def _retype(argument: Any, value: Array) -> None:
    argument.type = tf.as_dtype(value.dtype).as_datatype_enum
    argument.ClearField("handle_data")


def drop_side_effects(graph: Graph) -> None:
    """Remove control dependencies, such as assertions, except those that put a node in a branch or a loop."""
    top_level = graph.top_level()

    def is_a_pivot(reference: str) -> bool:
        source = graph.producer(graph.origin(node_name(reference)))
        inside = node_name(reference) not in top_level
        return inside and (source.op in (*SWITCHES, "Enter") or graph.is_loop_merge(source) or source.op == "Const")

    for node in graph:
        kept = [reference for reference in node.input if not reference.startswith("^") or is_a_pivot(reference)]
        if len(kept) < len(node.input):
            graph.put(edited(node, kept))
