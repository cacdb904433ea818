"""Batch normalisation that uses the batch's own statistics, and the moving ones that it could use instead."""

from collections.abc import Collection, Iterator

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    data_inputs,
    node_name,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import (
    BATCH_NORMS,
    DECREMENTS,
    GATES,
    PLAIN_ASSIGNMENTS,
    VARIABLES,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.training_nodes import BatchStatistic

_READS = {"ReadVariableOp", *GATES}
_AVERAGING = {"Add", "AddV2", "Cast", "Identity", "Mul", "Reshape", "Squeeze", "Sub", *GATES}
_REDUCTIONS = {"Mean", "Sum"}
_MAX_AVERAGING_STEPS = 12


def uses_batch_statistics(graph: Graph, node: Node) -> bool:
    """Whether a node takes statistics over the batch. Every form of `tf.nn.moments` reduces over the first axis."""
    if node.op in BATCH_NORMS:
        return bool(node.attr["is_training"].b)
    # A function's nodes go by other names, so their axes cannot be looked up.
    if node.op not in _REDUCTIONS or id(graph.nodes.get(node.name)) != id(node):
        return False
    axes = graph.constant(node.input[1])
    return axes is not None and 0 in axes


def find_batch_statistics(graph: Graph, outputs: Collection[str], inputs: Collection[str]) -> list[BatchStatistic]:
    """The statistics that the outputs need, in a graph that still has the nodes which update moving averages."""
    needed = graph.ancestors(outputs) & graph.descendants(
        [name for name in inputs if name in graph.nodes], by_value=True
    )
    users = [node for node in graph if node.name in needed and uses_batch_statistics(graph, node)]
    if not users:
        return []
    averages = dict(_moving_averages(graph, needed))
    found = []
    for node in users:
        if node.op in BATCH_NORMS:
            pair = [averages.get(f"{node.name}:{number}") or _own_average(graph, node, number) for number in (1, 2)]
            found.append(BatchStatistic(node.name, tuple(filter(None, pair)) if all(pair) else ()))
    averaged = {
        node_name(tensor): variable for tensor, variable in averages.items() if _reduction_behind(graph, tensor)
    }
    found += [BatchStatistic(name, (variable,), _kept_axes(graph, name)) for name, variable in averaged.items()]

    def inputs_until_averaged(name: str) -> list[str]:
        return [] if name in averaged else [node_name(tensor) for tensor in data_inputs(graph.nodes[name])]

    normalising = reach((name for name in needed if graph.nodes[name].op in ("Rsqrt", "Sqrt")), inputs_until_averaged)
    unaveraged = [node for node in users if node.op in _REDUCTIONS and node.name in normalising - averaged.keys()]
    return found + [BatchStatistic(node.name, ()) for node in unaveraged]


def _own_average(graph: Graph, fused: Node, number: int) -> str | None:
    """The variable that a fused operator is given. Since TensorFlow 2.2 it does the averaging itself."""
    variable = graph.producer(graph.origin(fused.input[2 + number], _READS))
    return variable.name if variable.op in VARIABLES else None


def _moving_averages(graph: Graph, needed: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each needed tensor that is averaged into a variable, with that variable."""
    for node in graph:
        if node.op not in DECREMENTS | PLAIN_ASSIGNMENTS:
            continue
        variable = graph.producer(graph.origin(node.input[0], GATES))
        if variable.op not in VARIABLES:
            continue
        variable = _debiased(graph, variable)
        terms = data_inputs(node)[1:]
        for _ in range(_MAX_AVERAGING_STEPS):
            yield from ((tensor, variable.name) for tensor in terms if node_name(tensor) in needed)
            steps = (graph.producer(tensor) for tensor in terms if node_name(tensor) not in needed)
            terms = [tensor for step in steps if step.op in _AVERAGING for tensor in data_inputs(step)]


def _debiased(graph: Graph, variable: Node) -> Node:
    """The real variable. With `zero_debias`, the average goes into a helper that is named after it."""
    stem = variable.name.removesuffix("/biased")
    namesakes = [node for node in graph if node.op in VARIABLES and f"/{stem}".endswith(f"/{node.name}")]
    return max(namesakes, key=lambda node: len(node.name), default=variable)


def _reduction_behind(graph: Graph, tensor: str) -> Node | None:
    """The reduction over the batch that a statistic is made from, by nothing but arithmetic."""
    nodes = [graph.producer(tensor)]
    for _ in range(_MAX_AVERAGING_STEPS):
        if reduction := next(
            (node for node in nodes if node.op in _REDUCTIONS and uses_batch_statistics(graph, node)), None
        ):
            return reduction
        nodes = [
            graph.producer(name) for node in nodes if node.op in _AVERAGING | {"Maximum"} for name in data_inputs(node)
        ]
    return None


def was_trained(average: Array) -> bool:
    """Whether a moving average has left its first value, which is all zeros or all ones."""
    return bool(average.any() and (average != 1).any())


def _kept_axes(graph: Graph, statistic: str) -> tuple[int, ...]:
    reduction = _reduction_behind(graph, statistic)
    if not reduction or not reduction.attr["keep_dims"].b or graph.nodes[statistic].op in ("Squeeze", "Reshape"):
        return ()
    axes = graph.constant(reduction.input[1])
    return () if axes is None else tuple(axes.ravel().tolist())
