"""Find the nodes that read or write a variable, through identities, gates, branches and loops."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, called_functions, node_name, port
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import (
    BRANCHES,
    GATES,
    VARIABLES,
    WHILES,
    writes_variable,
)


@dataclass(frozen=True)
class Use:
    """One input of one node that stands for a variable."""

    node: str
    position: int
    writes: bool
    moments: tuple[str, ...]  # The nodes that touch the variable: this one, or those that it is a gate to.
    snapshot: str | None = None  # The first identity on the way from a reference variable, which shares its memory.


class VariableUses:
    """The uses of variables in one scope. The nodes in `fetched` count as uses even if they only hand one on."""

    def __init__(self, graph: Graph, scope: Scope, fetched: Collection[str] = ()) -> None:
        self._graph, self._fetched = graph, fetched
        self._consumers: dict[tuple[str, int], list[tuple[Node, int]]] = defaultdict(list)
        for node in scope.nodes.values():
            for position, reference in enumerate(node.input):
                if not reference.startswith("^"):
                    self._consumers[node_name(reference), port(reference)].append((node, position))

    def of(self, variable: str, *, is_resource: bool) -> list[Use]:
        return list(self._behind(variable, 0, is_resource))

    def _behind(self, name: str, output: int, is_resource: bool) -> Iterator[Use]:
        for node, position in self._consumers[name, output]:
            if node.op in GATES and position == 0:
                inner = [use for side in (0, 1) for use in self._behind(node.name, side, is_resource)]
                moments = tuple(moment for use in inner for moment in use.moments)
                yield Use(node.name, position, any(use.writes for use in inner), moments or (node.name,))
            elif node.op in ("Identity", "IdentityN", "RefIdentity") and node.name not in self._fetched:
                is_a_snapshot = not is_resource and node.op != "RefIdentity"
                for use in self._behind(node.name, position, is_resource):
                    yield replace(use, snapshot=node.name) if is_a_snapshot else use
            else:
                is_target = writes_variable(node.op) and position == 0
                writes = is_target or (is_resource and self._writes_inside(node, position))
                yield Use(node.name, position, writes, (node.name,))
                # A loop gives back the handles that it took, and a write gives back its reference.
                if node.op in WHILES if is_resource else is_target:
                    yield from self._behind(node.name, position, is_resource)

    def _writes_inside(self, node: Node, position: int) -> bool:
        for function in functions_of(self._graph, node):
            body = VariableUses(self._graph, Scope({inner.name: inner for inner in function.node_def}, function))
            if any(use.writes for use in body.of(argument_of(function, node, position).name, is_resource=True)):
                return True
        return False


def functions_of(graph: Graph, node: Node) -> list[Any]:
    """The branches of a node, or its body and its condition."""
    names = called_functions(node) if node.op in BRANCHES | WHILES else ()
    return [graph.functions[name] for name in names if name in graph.functions]


def argument_of(function: Any, caller: Node, position: int) -> Any:
    """The function's argument for one input of a loop, or of a branch, whose first input makes the choice."""
    return function.signature.input_arg[position - (caller.op in BRANCHES)]


def writers(graph: Graph) -> dict[str, list[str]]:
    """The nodes that write each variable that is written at all. A branch, a loop or a gate stands for its inside."""
    if not any(writes_variable(node.op) for node in graph.all_nodes()):
        return {}
    uses = VariableUses(graph, graph.scope())
    found = {
        node.name: [use.node for use in uses.of(node.name, is_resource=node.op == "VarHandleOp") if use.writes]
        for node in graph
        if node.op in VARIABLES
    }
    return {variable: nodes for variable, nodes in found.items() if nodes}
