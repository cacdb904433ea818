"""Return the reference's variables to the values that its saver gave them."""

from collections.abc import Collection

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.running.session import Session
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import make_placeholder
from modelkiln.conversion.sources.tensorflow.graph.structure.variable_access import add_read, make_assignment


class SavedState:
    """A copy of some variables in a session, and the nodes that read them and put them back."""

    def __init__(self, graph: Graph, variables: Collection[str]) -> None:
        """Add those nodes to the graph."""
        self._reads: dict[str, str] = {}  # By the placeholder that takes the value back.
        self._assignments: list[str] = []
        self._values: dict[str, Array] = {}
        for variable in (graph.nodes[name] for name in variables):
            graph.put(value := make_placeholder(f"{variable.name}/as_saved", variable.attr["dtype"].type, None))
            graph.put(assignment := make_assignment(f"{value.name}/assign", variable, value.name))
            self._reads[f"{value.name}:0"] = f"{add_read(graph, variable.name)}:0"
            self._assignments.append(assignment.name)

    @property
    def nodes(self) -> list[str]:
        return [*self._reads.values(), *self._assignments]

    def remember(self, session: Session) -> None:
        if self._reads:
            values = session.run(list(self._reads.values()), {})
            self._values = {name: value.copy() for name, value in zip(self._reads, values, strict=True)}

    def put_back(self, session: Session) -> None:
        if self._values:
            session.run([], self._values, self._assignments)
