"""Rewrite nodes of a TensorFlow graph as formulas of other TensorFlow operators."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, edited, node_name


def scopes_with(graph: Graph, operators: Collection[str], *, only_reached: bool) -> Iterator[Scope]:
    """The main graph and each function, or each that it reaches, if they have such an operator, open for editing."""
    if any(node.op in operators for node in graph):
        yield graph.scope()
    for name in graph.reached(graph) if only_reached else sorted(graph.functions):
        if any(node.op in operators for node in graph.functions[name].node_def):
            with graph.editing_function(name) as scope:
                yield scope


def rewrite_each(
    graph: Graph, operators: Collection[str], rewrite: Callable[[Scope, Node], None], *, only_reached: bool = False
) -> None:
    """Call `rewrite` for each node of these operators, in the bodies of loops and branches too."""
    for scope in scopes_with(graph, operators, only_reached=only_reached):
        for node in [node for node in scope.nodes.values() if node.op in operators]:
            rewrite(scope, node)


def source_of(scope: Scope, reference: str) -> Node | None:
    """The node behind any identities, or None for a function's argument."""
    node = scope.nodes.get(node_name(reference))
    return source_of(scope, node.input[0]) if node is not None and node.op == "Identity" else node


def constant_in(scope: Scope, reference: str) -> Array | None:
    node = source_of(scope, reference)
    return tf.make_ndarray(node.attr["value"].tensor) if node is not None and node.op == "Const" else None


def range_end(scope: Scope, reference: str) -> str | None:
    """The tensor that a range ends before, if it counts from 0 in steps of 1."""
    node = source_of(scope, reference)
    if node is None or node.op != "Range" or [constant_in(scope, node.input[at]) for at in (0, 2)] != [0, 1]:
        return None
    return str(node.input[1])


def splice(
    scope: Scope, node: Node, formula: Callable[..., Any], operands: Sequence[tuple[str, Any]], ties: Sequence[str] = ()
) -> None:
    """Replace a node with the operators that `formula` makes. The last of them takes the node's name.

    Each operand is a tensor with its type. Their ranks are not known to the formula. Its constants get the control
    inputs `ties`, without which TensorFlow cannot run them inside one of its old loops.
    """
    with tf.Graph().as_default() as sketch, tf.name_scope(f"{node.name}/retyped/"):
        placeholders = [tf.compat.v1.placeholder(dtype) for _, dtype in operands]
        formula(*placeholders)
    renamed = {tensor.op.name: reference for tensor, (reference, _) in zip(placeholders, operands, strict=True)}
    made = [added for added in sketch.as_graph_def().node if added.name not in renamed]
    made[-1].name = node.name
    for added in made:
        inputs = [renamed.get(name, name) for name in added.input]
        scope.nodes[added.name] = edited(added, inputs or ties)
