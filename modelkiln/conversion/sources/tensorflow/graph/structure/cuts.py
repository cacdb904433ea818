"""Find the `inputs` and `outputs` that leave some nodes out of a graph."""

from collections.abc import Callable, Collection, Iterable
from posixpath import commonpath, dirname

import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import LAYERS, LOOKUPS, VARIABLES

# The name by which `inputs` and `outputs` know a tensor, if they do.
CutName = Callable[[str], str | None]
Cut = dict[str, list[str]]


def cuts_around(
    graph: Graph, nodes: Collection[str], inputs: Collection[str], outputs: Collection[str], cut_name: CutName = str
) -> list[Cut]:
    """The options that leave out the nodes before the first layer, and everything from the others on; if any do."""
    cut = _Cutter(graph, inputs, cut_name).around(set(nodes), outputs)
    return [cut] if cut else []


class _Cutter:
    def __init__(self, graph: Graph, inputs: Collection[str], cut_name: CutName) -> None:
        self._graph, self._inputs, self._cut_name = graph, set(inputs), cut_name
        self._ordered, self._consumers, self._top_level = graph.ordered(), graph.consumers(), graph.top_level()
        self._from_inputs = graph.descendants(inputs, by_value=True)
        self._layers = {name for name in self._from_inputs if self._is_a_layer(graph.nodes[name])}
        self._after_a_layer = graph.descendants(self._layers)

    def around(self, nodes: set[str], outputs: Collection[str]) -> Cut:
        graph = self._graph
        early = nodes - self._after_a_layer if self._layers else set()
        front: set[str] = set()
        for node in reversed(self._ordered):
            if node.name in early and node.name not in front:
                front |= graph.ancestors(self._step_of(node.name, early & graph.ancestors([node.name])))
        back = graph.descendants(reach(graph.descendants(nodes - front), self._inseparable_inputs))
        edges = [
            (tensor, node.name)
            for node in self._ordered
            for tensor in data_inputs(node)
            if node_name(tensor) in self._from_inputs
        ]
        ended = back | self._inputs
        new_inputs = [tensor for tensor, user in edges if node_name(tensor) in front and user not in front | back]
        new_outputs = [tensor for tensor, user in edges if user in back and node_name(tensor) not in ended]
        if back:
            new_outputs += [tensor for tensor in outputs if node_name(tensor) not in back]
        if (back and not new_outputs) or not all(map(self._cut_name, [*new_inputs, *new_outputs])):
            return {}
        sides = {"inputs": new_inputs, "outputs": new_outputs}
        return {key: list(dict.fromkeys(str(self._cut_name(t)) for t in side)) for key, side in sides.items() if side}

    def _step_of(self, start: str, earlier: set[str]) -> set[str]:
        """The preprocessing step that begins at a node: up to one tensor of numbers, and on to the end of its scope.

        Nobody wants to feed the pieces of a ragged tensor, or a loop's list. Without such a tensor before the first
        layer, the step ends as soon as all of its results can be fed. `earlier` nodes may belong to the same step.
        """
        following = self._graph.descendants([start]) - self._after_a_layer
        step: set[str] = set()
        feedable: set[str] = set()
        for node in (node for node in self._ordered if node.name in following):
            # The order puts a TensorFlow 1 loop's body after its exits.
            step |= self._graph.ancestors([node.name]) & following if node.op == "Exit" else {node.name}
            results = self._results_of(step)
            if not all(map(self._can_cut_at, results)):
                continue
            if len(results) == 1 and self._graph.dtype(*results) != tf.string:
                return step | (self._rest_of_scope(step | earlier, following) or self._rest_of_scope(step, following))
            feedable = feedable or set(step)
        return feedable or {start}

    def _results_of(self, step: set[str]) -> set[str]:
        users = (user for name in step for user in self._consumers[name] if user.name not in step)
        return {tensor for user in users for tensor in data_inputs(user) if node_name(tensor) in step}

    def _rest_of_scope(self, step: set[str], following: set[str]) -> set[str]:
        """What follows a step within the name scope that holds it, if that scope is not the whole model's."""
        scope = commonpath([dirname(name).lstrip("/") for name in step]) + "/"
        rest = {name for name in following if name.startswith(scope)}
        results = self._results_of(step & following | rest)
        is_its_own = not any(layer.startswith(scope) for layer in self._layers)
        return rest if is_its_own and len(results) == 1 and self._can_cut_at(*results) else set()

    def _inseparable_inputs(self, name: str) -> Iterable[str]:
        tensors = (tensor for tensor in data_inputs(self._graph.nodes[name]) if node_name(tensor) in self._from_inputs)
        return (node_name(tensor) for tensor in tensors if not self._can_cut_at(tensor))

    def _can_cut_at(self, tensor: str) -> bool:
        dtype = tf.as_dtype(self._graph.dtype(tensor) or tf.float32)
        users = (user for user in self._consumers[node_name(tensor)] if user.op.startswith("TensorArray"))
        is_a_flow = any(data_inputs(user)[-1] == tensor for user in users)  # It stands for an array's content.
        is_plain = dtype not in (tf.variant, tf.resource) and not dtype.is_complex and not is_a_flow
        is_named = node_name(tensor) in self._inputs or self._cut_name(tensor) is not None
        return node_name(tensor) in self._top_level and is_plain and is_named

    def _is_a_layer(self, node: Node) -> bool:
        if node.op in LOOKUPS:  # An embedding.
            table = self._graph.origin(node.input[0], {"ReadVariableOp"})
            is_stored = self._graph.producer(table).op in ("Const", *VARIABLES)
            return is_stored and tf.as_dtype(self._graph.dtype(node.name) or tf.int32).is_floating
        return any(inner.op in LAYERS for inner in self._graph.within(node))
