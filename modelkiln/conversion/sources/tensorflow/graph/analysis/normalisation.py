"""Tell a statistic that normalises a batch from any other mean or sum."""

from collections.abc import Collection

from modelkiln.conversion.sources.tensorflow.graph.analysis.arithmetic import ARITHMETIC, SAME_VALUE
from modelkiln.conversion.sources.tensorflow.graph.edits.branches import evaluate
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import BATCH_NORMS, PASS_THROUGH

REDUCTIONS = {"Mean", "Sum"}
_ROOTS = {"Pow", "Rsqrt", "Sqrt"}
ELEMENTWISE = {"Maximum", "Square", "SquaredDifference", *_ROOTS, *ARITHMETIC, *SAME_VALUE, *PASS_THROUGH}


def reduces_first_axis(graph: Graph, reduction: Node) -> bool:
    """Whether it reduces over a first axis that may be the batch: one that no stack or transpose has put there."""
    axes = evaluate(graph, reduction.input[1])
    if axes is None or 0 not in axes:
        return False
    source = graph.producer(graph.origin(reduction.input[0], ELEMENTWISE - {"Reshape"}))
    if source.op == "Pack" and source.attr["axis"].i == 0:
        return axes.size > 1
    order = evaluate(graph, source.input[1]) if source.op == "Transpose" else None
    return order is None or order.tolist().index(0) in axes


class Normalisations:
    """The normalisations in one graph, of tensors that are computed from `data`."""

    def __init__(self, graph: Graph, data: Collection[str]) -> None:
        self._graph, self._consumers = graph, graph.consumers()
        self._from_data = graph.descendants(data, by_value=True)
        self._nodes = [node for node in graph if node.name in self._from_data]

    def fused(self) -> list[Node]:
        """The fused operators that take statistics of their input."""
        return [node for node in self._nodes if node.op in BATCH_NORMS and node.attr["is_training"].b]

    def over_the_batch(self) -> list[Node]:
        """The nodes whose statistics make each example's scale depend on the other examples."""
        reductions = (node for node in self._nodes if node.op in REDUCTIONS)
        return [node for node in self.fused() if not self._keeps_examples_apart(node)] + [
            node for node in reductions if self.normalises(node, scaling=True) and reduces_first_axis(self._graph, node)
        ]

    def statistics_of_the_batch(self) -> list[Node]:
        """The nodes of `over_the_batch`, with the means that their variances are taken around."""
        nodes = self.over_the_batch()
        return nodes + [
            self._graph.nodes[name]
            for node in nodes
            if node.op in REDUCTIONS
            for name in reach([node_name(node.input[0])], self._elementwise_operands)
            if self._graph.nodes[name].op in REDUCTIONS
        ]

    def count_stored(self) -> int:
        """How many times the graph scales by statistics that are not those of its input."""
        return sum(
            not node.attr["is_training"].b if node.op in BATCH_NORMS else node.name not in self._from_data
            for node in self._graph
            if node.op in (*BATCH_NORMS, "Rsqrt", "Sqrt")
        )

    def normalises(self, reduction: Node, *, scaling: bool = False) -> bool:
        """Whether a reduction is applied to the tensor that it was taken of; with `scaling`, by way of a root."""
        own, flow = self._sources(node_name(reduction.input[0])), self._results([reduction.name])
        if scaling:
            flow = self._results([name for name in flow if self._graph.nodes[name].op in _ROOTS])
        operands = {node_name(tensor) for name in flow for tensor in data_inputs(self._graph.nodes[name])}
        return any(own & self._sources(name) for name in (operands - flow) & self._from_data if name != reduction.name)

    def _results(self, names: Collection[str]) -> set[str]:
        """What elementwise operators make of these nodes. A reduction's own operand does not count as met by it."""
        flow = reach(names, lambda name: (user.name for user in self._consumers[name] if user.op in ELEMENTWISE))
        return {name for name in flow if self._graph.nodes[name].op not in REDUCTIONS}

    def _sources(self, name: str) -> set[str]:
        """The node, and those that elementwise operators make it from, other than statistics."""
        above = reach([name], self._elementwise_operands) & self._from_data
        return {name for name in above if self._graph.nodes[name].op not in REDUCTIONS}

    def _elementwise_operands(self, name: str) -> list[str]:
        node = self._graph.nodes[name]
        return list(map(node_name, data_inputs(node))) if node.op in ELEMENTWISE else []

    def _keeps_examples_apart(self, fused: Node) -> bool:
        """Whether the batch is folded into the channels, which is how layer and instance norm use the operator."""
        graph = self._graph
        reshape = graph.producer(graph.origin(fused.input[0], {"Cast"}))
        if reshape.op != "Reshape":
            return False
        target = graph.producer(graph.origin(reshape.input[1]))
        first = graph.constant(target.input[0] if target.op == "Pack" else target.name)
        if first is None or first.flat[0] != 1:
            return False
        is_transposed = graph.producer(graph.origin(reshape.input[0])).op == "Transpose"
        return bool(fused.attr["data_format"].s.startswith(b"NC") != is_transposed)
