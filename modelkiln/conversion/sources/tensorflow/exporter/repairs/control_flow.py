"""Branches and loops that tf2onnx loses its way in."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from modelkiln.conversion.core.operators import bodies_of
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    control_inputs,
    data_inputs,
    edited,
    make_node,
    node_name,
    port,
)

Rewriter = Callable[[Any, list[Any]], list[Any]]


@repairs("TensorListFromTensor", "TensorListStack")
def list_as_tensor(site: Site) -> None:
    """Convert a tensor list that is made from a tensor, or stacked into one.

    tf2onnx makes an Identity of it but leaves the second input on, which only its optimiser clears away.
    """
    site.as_stock()
    if site.node.type == "Identity":
        site.graph.replace_inputs(site.node, site.node.input[:1])


def state_loop_counters(model: ir.Model) -> None:
    """Say that each loop's counter is a scalar. tf2onnx may lose that, and ONNX Runtime then refuses the loop."""
    for body in (body for node in model.graph.all_nodes() if node.op_type == "Loop" for body in bodies_of(node)):
        if body.inputs[0].shape is None:
            body.inputs[0].shape = ir.Shape([])


def innermost_first(rewrite_loops: Rewriter) -> Rewriter:
    """Wrap a loop rewriter so that it takes inner loops first.

    tf2onnx takes TensorFlow 1 loops in the graph's order, and an outer one then swallows the entries of an inner.
    """

    def rewrite(graph: Any, nodes: list[Any]) -> list[Any]:
        conditions = [node for node in nodes if node.type == "LoopCond"]
        if len(conditions) < 2:
            return rewrite_loops(graph, nodes)
        # A loop's name scope holds those of the loops inside it.
        conditions.sort(key=lambda node: (-node.name.count("/"), node.name))
        graph.reset_nodes(conditions + [node for node in nodes if node.type != "LoopCond"])
        return rewrite_loops(graph, graph.get_nodes())

    return rewrite


def cautious_about_merges(infer: Callable[[Any], bool], *, in_loops_too: bool) -> Callable[[Any], bool]:
    """Wrap shape inference so that it does not guess at a Merge.

    Where the shape of only one input of a `Merge` is known, tf2onnx gives it to the other as well.

    With an empty constant in one branch, it then folds the whole model away. Only the rank is safe to assume.
    """

    def infer_shape(operation: Any) -> bool:
        if operation.type != "Merge" or operation.outputs[0].shape.rank is not None:
            return infer(operation)
        ranks = {tensor.shape.rank for tensor in operation.inputs}
        is_a_loop = any(tensor.op.type == "NextIteration" for tensor in operation.inputs)
        if None not in ranks or len(ranks) != 2 or (is_a_loop and not in_loops_too):
            return infer(operation)
        (rank,) = ranks - {None}
        for tensor in (*operation.inputs, operation.outputs[0]):
            tensor.set_shape([None] * rank)
        return True

    return infer_shape


def separate_function_names(graph: Graph) -> None:
    """Give the nodes of each function names that the graph does not have.

    tf2onnx takes a node of a function for the node of the same name in the graph around it.
    """
    taken = set(graph.nodes)
    for number, name in enumerate(sorted(graph.functions)):
        function = graph.functions[name]
        members = [*function.signature.input_arg, *function.node_def]
        renamed = {member.name: f"{member.name}_in_body_{number}" for member in members if member.name in taken}
        taken.update(member.name for member in members)
        for argument in function.signature.input_arg:
            argument.name = renamed.get(argument.name, argument.name)
        for node in function.node_def:
            node.name = renamed.get(node.name, node.name)
            node.input[:] = [_renamed(reference, renamed) for reference in node.input]
        for results in (function.ret, function.control_ret):
            results.update({key: _renamed(reference, renamed) for key, reference in results.items()})


def _renamed(reference: str, names: dict[str, str]) -> str:
    name = node_name(reference)
    return reference.replace(name, names.get(name, name), 1)


def gate_constant_branches(graph: Graph) -> None:
    """Route each constant branch through its Switch.

    tf2onnx finds a TensorFlow 1 branch by walking back to its `Switch`, so it misses one that is a constant.
    """
    for merge in graph:
        if merge.op == "Merge" and not graph.is_loop_merge(merge):
            graph.put(edited(merge, [_gated(graph, tensor) for tensor in data_inputs(merge)]))


def _gated(graph: Graph, tensor: str) -> str:
    constant = graph.producer(graph.origin(tensor))
    pivots = [graph.origin(name[1:]) for name in control_inputs(constant)] if constant.op == "Const" else []
    pivot = next((name for name in pivots if graph.producer(name).op == "Switch"), None)
    if pivot is None:
        return tensor
    outside = edited(constant, [])
    outside.name = f"{constant.name}/outside"
    gate = make_node(
        f"{constant.name}/gate", "Switch", [outside.name, graph.producer(pivot).input[1]], T=constant.attr["dtype"].type
    )
    graph.put(outside)
    graph.put(gate)
    return f"{gate.name}:{port(pivot)}"
