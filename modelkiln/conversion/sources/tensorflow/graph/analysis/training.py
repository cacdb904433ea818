"""Tell the model from what trains it: gradients, updates, labels, losses, metrics and summaries."""

import re
from collections.abc import Collection

from modelkiln.conversion.sources.tensorflow.graph.analysis.author_names import named_by_author
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import (
    GATES,
    LAYERS,
    LOOKUPS,
    SHAPE_ONLY,
    VARIABLES,
    WHILES,
    is_optimiser_step,
    writes_variable,
)

LOSS_OPERATORS = {
    "SoftmaxCrossEntropyWithLogits",
    "SparseSoftmaxCrossEntropyWithLogits",
    "CTCLoss",
    "InTopK",
    "InTopKV2",
}
DISTANCES = {"Sub", "SquaredDifference"}
_COMPARISONS = {"Equal", "NotEqual", "SquaredDifference", *LOSS_OPERATORS}
_MEASURES = {"L2Loss", "Log", "Log1p", "LogSoftmax"}
_REDUCTIONS = {"All", "Any", "Max", "Mean", "Min", "Prod", "Sum"}
_GRADIENT_OPERATOR = re.compile(
    r"\w+Grad(V\d)?|\w+BackpropFilter\w*|BroadcastGradientArgs|SymbolicGradient|StackPush\w*"
)
_GRADIENT_SCOPE = re.compile(r"(.*/)?(gradients(_\d+)?/(?=.*_grad/)|gradient_tape(_\d+)?/)")
_BOOKKEEPING = re.compile(r"\w*Summary\w*|Save\w*|Queue\w+|Assert|NoOp|PrintV2|MakeIterator|Stage")


def gradient_nodes(graph: Graph) -> set[str]:
    """The nodes that compute gradients or apply them. A scope counts only if it holds some operator's gradient."""
    scopes = tuple({found[0] for node in graph if (found := _GRADIENT_SCOPE.match(node.name))})
    return {
        node.name
        for node in graph
        if is_optimiser_step(node.op) or _GRADIENT_OPERATOR.fullmatch(node.op) or node.name.startswith(scopes)
    }


class TrainingGraph:
    """A training graph, with its layers, labels, losses and bookkeeping as sets of node names.

    Data flows by value here: a tensor's shape alone ties nothing to it.
    """

    def __init__(self, graph: Graph, data: Collection[str]) -> None:
        self.graph = graph
        self.consumers = graph.consumers()
        self.has_variables = any(node.op in VARIABLES for node in graph)
        self.gradients = gradient_nodes(graph) if self.has_variables else set()
        self.bookkeeping = self._bookkeeping()
        self.from_data = self.downstream(data)
        self.layers = {name for name in self.from_data if self._is_layer(graph.nodes[name])}
        self.computed = self.downstream(self.layers) if self.layers else self.from_data - set(data)
        self.collapsed = self._collapsed()
        self.ends = {name for name in self.computed if not self.consumers[name]}
        self.unproven: set[str] = set()  # Nodes that may be the model's or a loss's, wherever they were put.
        self.labels = self._labels(data)
        self._losses = {name for name in self.from_data if self._is_a_loss(graph.nodes[name])}
        self.loss = self.downstream([*self.labels, *self._losses])
        if self.has_variables:
            self.loss |= self._final(self.collapsed)
        if not self.gradients:
            self.loss -= graph.ancestors(self._ends_that_are_results())
            self.labels &= self.loss

    def downstream(self, roots: Collection[str]) -> set[str]:
        return reach(roots, lambda name: (node.name for node in self.users(name)))

    def users(self, name: str) -> list[Node]:
        return [
            node for node in self.consumers[name] if node.op not in SHAPE_ONLY and node.name not in self.bookkeeping
        ]

    def is_a_proven_measure(self, name: str) -> bool:
        """Whether a node follows a cross-entropy, or a test of a label for equality."""
        nodes = (self.graph.nodes[each] for each in self.graph.ancestors([name]) & self.loss)
        return any(node.name in self._losses or node.op in ("Equal", "NotEqual") for node in nodes)

    def named_ends_of_gradients(self) -> set[str]:
        """What the author made from gradients and named, such as a saliency map."""
        nodes = (self.graph.nodes[name] for name in self.graph.descendants(self.gradients) - self.gradients)
        return {
            node.name
            for node in nodes
            if not (self.consumers[node.name] or writes_variable(node.op) or _BOOKKEEPING.fullmatch(node.op))
            and named_by_author(node)
            and self.graph.stated_shapes.get(f"{node.name}:0")
        }

    def _ends_that_are_results(self) -> set[str]:
        """The ends that only look like losses. Nothing is trained on them, so their own steps are the only evidence."""
        results, suspects = set(), self.ends & self.loss
        has_other_ends = bool(self.ends - suspects)
        for end in suspects:
            is_proven = end in self.collapsed and self.is_a_proven_measure(end)
            if not is_proven and not self.compares(end):
                results.add(end)
                continue
            sums_up_a_prediction = end in self.collapsed and (self.has_variables or self._follows_a_named_node(end))
            if not (is_proven or has_other_ends or sums_up_a_prediction):
                results.add(end)
            if not is_proven or not (has_other_ends or self.has_variables):
                self.unproven.add(end)
        return results

    def compares(self, end: str) -> bool:
        """Whether a difference or a logarithm lies between the last layer and a node."""
        return any(node.op in _MEASURES | _COMPARISONS or self.is_a_difference(node) for node in self._last_steps(end))

    def _follows_a_named_node(self, end: str) -> bool:
        return any(named_by_author(node) and node.name not in self.loss for node in self._last_steps(end))

    def _last_steps(self, end: str) -> list[Node]:
        names = (self.graph.ancestors([end]) & self.computed) - self.graph.ancestors(self.layers)
        return [self.graph.nodes[name] for name in names]

    def is_a_difference(self, node: Node) -> bool:
        """Whether a node subtracts one example's tensor from another."""
        operands = set(map(node_name, data_inputs(node)))
        return node.op in DISTANCES and operands <= self.from_data and operands.isdisjoint(self.collapsed)

    def _bookkeeping(self) -> set[str]:
        """Summaries, savers, gradients and updates. In a frozen graph, any gradients are part of the model."""
        roots = [node.name for node in self.graph if _BOOKKEEPING.fullmatch(node.op) or is_optimiser_step(node.op)]
        if self.has_variables:
            roots += [*self.gradients, *(node.name for node in self.graph if writes_variable(node.op))]

        def spreads_to(name: str, user: Node) -> bool:
            if writes_variable(self.graph.nodes[name].op):
                return user.op not in LAYERS  # The model reads on from it: state, which is refused later, by name.
            return user.op not in WHILES  # A loop is handed lists in which to keep values for its gradient.

        return reach(roots, lambda name: (user.name for user in self.consumers[name] if spreads_to(name, user)))

    def _is_layer(self, node: Node) -> bool:
        others = [name for name in data_inputs(node) if node_name(name) not in self.from_data]
        if node.op in LAYERS:
            return bool(others)
        if node.op in LOOKUPS and data_inputs(node)[0] not in others:
            return False
        weights = {*VARIABLES, "Const"} if node.op in LOOKUPS else VARIABLES
        origins = (self.graph.origin(name, {"ReadVariableOp", *GATES}) for name in others)
        return any(self.graph.producer(name).op in weights for name in origins)

    def _is_a_loss(self, node: Node) -> bool:
        """Whether a node is a loss. Sigmoid cross-entropy has no operator, but a log1p(exp(…)) before no layer."""
        if self.has_variables and node.op == "Log1p" and self.graph.producer(node.input[0]).op == "Exp":
            below = self.downstream([node.name])
            return below.isdisjoint(self.layers) and not below.isdisjoint(self.collapsed)
        return node.op in LOSS_OPERATORS

    def _collapsed(self) -> set[str]:
        """Nodes whose value sums up the whole batch."""
        collapsed: set[str] = set()
        for node in self.graph.ordered():
            if node.name in self.from_data:
                sources = [name for name in map(node_name, data_inputs(node)) if name in self.from_data]
                if self._reduces_batch(node) or (sources and collapsed.issuperset(sources)):
                    collapsed.add(node.name)
        return collapsed

    def _reduces_batch(self, node: Node) -> bool:
        if node.op not in _REDUCTIONS:
            return bool(node.op == "L2Loss")
        if any(size != 1 for size in self.graph.stated_shapes.get(f"{node.name}:0") or ()):
            return False  # It leaves a vector, as does the mean of one sentence's tokens.
        axes = self.graph.constant(node.input[1])
        return bool(self.graph.producer(node.input[1]).op == "Range") if axes is None else 0 in axes

    def _final(self, names: set[str]) -> set[str]:
        """Those that never flow back into a tensor with a row for each example."""
        rest = self.from_data - names - self.loss
        return names - reach(rest, lambda name: map(node_name, data_inputs(self.graph.nodes[name])))

    def _labels(self, data: Collection[str]) -> set[str]:
        """Inputs that meet the model only to be compared with it."""
        meetings = {name: self._meetings(name) for name in data}
        suspects = {name for name in data if self._is_compared(name, meetings[name])}

        def feeds_another_comparison(name: str) -> bool:
            later = self.downstream([node.name for node in meetings[name]])
            others = (node for other in suspects - {name} for node in meetings[other] if node not in meetings[name])
            return any(node.name in later and node.op in DISTANCES | LOSS_OPERATORS for node in others)

        inner = {
            name for name in filter(feeds_another_comparison, suspects) if not self._masks_both(name, meetings[name])
        }
        return (suspects - inner) | {name for name in inner if self._picks_a_score(name, meetings[name])}

    def _masks_both(self, source: str, meetings: list[Node]) -> bool:
        """Whether an input only multiplies a result that is then compared with a label that it has masked too."""
        labelled = self.downstream([source]) - self.computed
        users = [user for node in meetings for user in self.users(node.name)]
        return all(node.op == "Mul" for node in meetings) and all(
            user.op in DISTANCES and not labelled.isdisjoint(map(node_name, data_inputs(user))) for user in users
        )

    def _picks_a_score(self, source: str, meetings: list[Node]) -> bool:
        """Whether an input only selects a score, as an action does: by an index, or by a product and a sum."""
        picks = [user for node in meetings if node.op == "Mul" for user in self.users(node.name)]
        is_compared = all(user.op in DISTANCES for node in picks for user in self.users(node.name))
        if not all(node.op in ("GatherNd", "Mul", *LOOKUPS) for node in meetings) or {n.op for n in picks} - {"Sum"}:
            return False
        if any(self.graph.nodes[name].op == "OneHot" for name in self.downstream([source])):
            return True
        picks += [node for node in meetings if node.op != "Mul"]
        if not is_compared or any(user.op in LOSS_OPERATORS for node in picks for user in self.users(node.name)):
            return False
        # A mask pools by the same steps, and a position is looked up by them.
        self.unproven.update(node.name for node in picks)
        return not any(map(named_by_author, picks))

    def _meetings(self, source: str) -> list[Node]:
        """Where an input, before any layer has touched it, is combined with a result that does not depend on it."""
        below = self.downstream([source])

        def untouched_users(name: str) -> list[str]:
            return [node.name for node in self.users(name) if node.name not in self.computed]

        return [
            node
            for name in sorted(reach([source], untouched_users))
            for node in self.users(name)
            if any(other in self.computed and other not in below for other in map(node_name, data_inputs(node)))
        ]

    def _is_compared(self, source: str, meetings: list[Node]) -> bool:
        below = self.downstream([source])
        if any(node.op in LOSS_OPERATORS for node in meetings):
            return True
        if below & self.layers or not below & self.collapsed:
            return False
        if any(node.op in _COMPARISONS | DISTANCES for node in meetings):
            return True
        ends = [name for name in below if not self.consumers[name]]
        return any(node.op in ("Mul", "GatherNd", *LOOKUPS) for node in meetings) and self.collapsed.issuperset(ends)
