"""Drop the results of `If` and `While` that nothing uses, such as those that training adds for its gradients."""

from collections.abc import Collection
from typing import Any

from tensorflow.core.framework.function_pb2 import FunctionDef

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.loops import (
    arguments_behind,
    names_behind,
    variables_behind,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, control_inputs, edited, node_name, port
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import IFS, WHILES


def trim_control_flow(graph: Graph, outputs: Collection[str]) -> None:
    """Drop the unused results of branches and loops, in a graph whose side effects no longer matter."""
    for name in [node.name for node in reversed(graph.ordered()) if node.op in IFS | WHILES]:
        if name not in map(node_name, outputs):
            live = graph.pruned(outputs)
            used = {port(tensor) for node in live for tensor in node.input if tensor.partition(":")[0] == name}
            if used:
                kept = (_trim_loop if graph.nodes[name].op in WHILES else _trim_branches)(
                    graph, edited(graph.nodes[name]), used
                )
                graph.rewire({f"{name}:{old}": f"{name}:{new}" for new, old in enumerate(kept)})


def _trim_branches(graph: Graph, node: Node, used: set[int]) -> list[int]:
    kept = sorted(used)
    for branch in ("then_branch", "else_branch"):
        _narrow(graph, node, branch, arguments=None, results=kept)
    _keep(node.attr["Tout"].list.type, kept)
    _keep(node.attr["output_shapes"].list.shape, kept)
    graph.put(node)
    return kept


def _trim_loop(graph: Graph, node: Node, used: set[int]) -> list[int]:
    body, condition = (graph.functions[node.attr[name].func.name] for name in ("body", "cond"))
    # tf2onnx expects Keras's counter and its limit in the first two places.
    needed = {0, 1, *used, *arguments_behind(condition, [0])} & set(range(len(body.signature.input_arg)))
    kept = sorted(variables_behind(graph, node, needed))
    _narrow(graph, node, "body", arguments=kept, results=kept)
    _narrow(graph, node, "cond", arguments=kept, results=[0])
    node.input[:] = [*(node.input[position] for position in kept), *control_inputs(node)]
    _keep(node.attr["T"].list.type, kept)
    _keep(node.attr["output_shapes"].list.shape, kept)
    graph.put(node)
    return kept


def _narrow(graph: Graph, caller: Node, attribute: str, arguments: list[int] | None, results: list[int]) -> None:
    """Gives the caller a function of its own, since others may share the whole one."""
    whole = graph.functions[caller.attr[attribute].func.name]
    function, needed = FunctionDef(signature=whole.signature), names_behind(whole, results)
    while function.signature.name in graph.functions:
        function.signature.name += "_"
    function.signature.ClearField("control_output")
    _keep(function.signature.output_arg, results)
    if arguments is not None:
        _keep(function.signature.input_arg, arguments)
    function.ret.update({result.name: whole.ret[result.name] for result in function.signature.output_arg})
    function.node_def.extend(
        edited(node, [name for name in node.input if name[0] != "^"]) for node in whole.node_def if node.name in needed
    )
    graph.functions[function.signature.name] = function
    caller.attr[attribute].func.name = function.signature.name
    for stale in ("_read_only_resource_inputs", "_num_original_outputs"):
        caller.attr.pop(stale, None)
    caller.ClearField("experimental_type")


def _keep(entries: Any, positions: list[int]) -> None:
    for position in reversed(range(len(entries))):
        if position not in positions:
            del entries[position]
