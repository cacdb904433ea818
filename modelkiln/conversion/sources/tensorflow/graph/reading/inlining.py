"""Inline function calls, as TensorFlow itself does before it runs a graph.

TensorFlow's own pass needs a graph that it can import, which is the very thing that we may not have yet.
"""

from typing import Any

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    control_inputs,
    edited,
    make_node,
    node_name,
    output_offsets,
    port,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import CALLS

_MAX_DEPTH = 64


def inline_calls(graph: Graph) -> None:
    """Everywhere, the bodies of loops and branches included. `If` and `While` themselves stay."""
    _inline_all(graph, graph.scope())
    for name in graph.reached(graph):
        if any(_callee(graph, node) for node in graph.functions[name].node_def):
            with graph.editing_function(name) as scope:
                _inline_all(graph, scope)


def _callee(graph: Graph, node: Node) -> Any:
    return graph.functions.get(node.attr["f"].func.name if node.op in CALLS else node.op)


def _inline_all(graph: Graph, scope: Scope) -> None:
    for _ in range(_MAX_DEPTH):
        calls = [node for node in scope.nodes.values() if _callee(graph, node)]
        if not calls:
            return
        results = {slot: name for call in calls for slot, name in _inline(graph, scope, call).items()}
        for node in list(scope.nodes.values()):
            inputs = [
                name if name[0] == "^" else results.get((node_name(name), port(name)), name) for name in node.input
            ]
            if inputs != list(node.input):
                scope.nodes[node.name] = edited(node, inputs)
    hint = "Rewrite the recursion as a loop, and save the model again."
    raise ModelkilnError("unsupported_op", f"The function that {calls[0].op} calls is recursive.", hint)


def _inline(graph: Graph, scope: Scope, call: Node) -> dict[tuple[str, int], str]:
    """Inline one call, and return the node that now gives each result. The call's name stands for them all."""
    function = _callee(graph, call)
    body = {node.name: node for node in function.node_def}
    operands = [name for name in call.input if not name.startswith("^")]
    arguments = dict(zip((argument.name for argument in function.signature.input_arg), operands, strict=True))

    def outside(reference: str) -> str:
        name = node_name(reference)
        if reference.startswith("^"):
            return f"^{node_name(arguments[name]) if name in arguments else f'{call.name}/{name}'}"
        if name in arguments:
            return str(arguments[name])
        if scope.in_function:
            return f"{call.name}/{reference}"
        output = reference.split(":")[1]
        return f"{call.name}/{name}:{output_offsets(body[name], graph.functions).get(output, 0) + port(reference)}"

    # Inside a TensorFlow 1 loop or branch, a node with no input has to be tied to one that is inside too.
    is_gated = any(node.op in ("Enter", "Switch") for node in scope.nodes.values())
    ties = [*control_inputs(call), *(f"^{node_name(name)}" for name in operands[:1] if is_gated)]
    for node in body.values():
        is_a_start = all(node_name(name) in arguments for name in node.input)
        inner = edited(node, [*map(outside, node.input), *(ties if is_a_start else [])])
        inner.name = f"{call.name}/{node.name}"
        scope.nodes[inner.name] = inner

    effects = [f"^{call.name}/{name}" for name in sorted(function.control_ret.values())]
    results = [
        make_node(
            f"{call.name}/result_{number}", "Identity", [outside(function.ret[result.name]), *effects], T=result.type
        )
        for number, result in enumerate(function.signature.output_arg)
    ]
    whole = make_node(call.name, "IdentityN" if results else "NoOp", [result.name for result in results] or effects)
    for result in results:
        whole.attr["T"].list.type.append(result.attr["T"].type)
    scope.nodes |= {node.name: node for node in (*results, whole)}
    return {(call.name, number): result.name for number, result in enumerate(results)}
