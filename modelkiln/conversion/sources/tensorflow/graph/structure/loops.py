"""Follow values through the body of a `While`."""

from collections.abc import Collection
from typing import Any

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, node_name


def names_behind(function: Any, results: Collection[int]) -> set[str]:
    """The nodes and arguments of a function that these of its results are computed from."""
    inputs = {node.name: [node_name(name) for name in node.input if name[0] != "^"] for node in function.node_def}
    ends = (node_name(function.ret[function.signature.output_arg[position].name]) for position in results)
    return reach(ends, lambda name: inputs.get(name, ()))


def arguments_behind(function: Any, results: Collection[int]) -> set[int]:
    names = names_behind(function, results)
    return {position for position, argument in enumerate(function.signature.input_arg) if argument.name in names}


def variables_behind(graph: Graph, loop: Node, results: Collection[int]) -> set[int]:
    """The positions of these loop variables, and of all that they are computed from in any number of turns."""
    body, needed = graph.functions[loop.attr["body"].func.name], set(results)
    while more := arguments_behind(body, needed) - needed:
        needed |= more
    return needed
