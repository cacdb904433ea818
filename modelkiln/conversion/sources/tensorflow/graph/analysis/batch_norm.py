"""Batch normalisation that uses the batch's own statistics, and the moving ones that it could use instead."""

import math
from collections.abc import Collection, Iterator

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.analysis.arithmetic import ARITHMETIC, SAME_VALUE, Probe
from modelkiln.conversion.sources.tensorflow.graph.analysis.normalisation import REDUCTIONS, Normalisations
from modelkiln.conversion.sources.tensorflow.graph.edits.branches import evaluate
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name, port
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import (
    BATCH_NORMS,
    DECREMENTS,
    DIVISIONS,
    GATES,
    PASS_THROUGH,
    PLAIN_ASSIGNMENTS,
    VARIABLES,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.training_nodes import BatchStatistic

_AVERAGING = {*ARITHMETIC, *SAME_VALUE, *PASS_THROUGH}
_WRITES = DECREMENTS | PLAIN_ASSIGNMENTS
_BESSELS_CORRECTION = 0.07  # A variance may be averaged in times n / (n - 1).


def find_batch_statistics(graph: Graph, outputs: Collection[str], inputs: Collection[str]) -> list[BatchStatistic]:
    """The statistics that the outputs need, in a graph that still has the nodes which update moving averages."""
    needed, data = graph.ancestors(outputs), [name for name in inputs if name in graph.nodes]
    live = graph.pruned(outputs)
    norms = Normalisations(live, [name for name in data if name in needed])
    averages = dict(_moving_averages(graph, needed & graph.descendants(data, by_value=True)))
    found, covered = [], set()
    for node in norms.fused():
        pair = [averages.get(f"{node.name}:{number}") for number in (1, 2)]
        if all(pair) and node.name in needed:
            found.append(BatchStatistic(node.name, tuple(filter(None, pair))))
            covered.add(node.name)
    for tensor, variable in averages.items():
        reductions = _reductions_behind(graph, tensor)
        if any(norms.normalises(reduction) for reduction in reductions):
            found.append(BatchStatistic(node_name(tensor), (variable,), _kept_axes(graph, tensor, reductions[0])))
            covered.update(reduction.name for reduction in reductions)
    return found + [BatchStatistic(node.name, ()) for node in norms.over_the_batch() if node.name in needed - covered]


def was_trained(average: Array) -> bool:
    """Whether a moving average has left its first value, which is the same number throughout."""
    return bool(average.min() != average.max() if average.size > 1 else average.any() and (average != 1).any())


def _moving_averages(graph: Graph, needed: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each needed tensor that is averaged into a variable, with that variable."""

    def terms(name: str) -> list[str]:
        node = graph.producer(name)
        return data_inputs(node) if node.name not in needed and node.op in _AVERAGING else []

    for write in (node for node in graph if node.op in _WRITES):
        variable = graph.producer(graph.origin(write.input[0], GATES))
        if variable.op not in VARIABLES:
            continue
        for tensor in sorted(reach(data_inputs(write)[1:], terms)):
            if node_name(tensor) in needed and _is_averaged(graph, tensor, write, variable):
                yield tensor, _debiased(graph, variable).name


def _is_averaged(graph: Graph, tensor: str, write: Node, variable: Node) -> bool:
    """Whether a write moves the variable a part of the way to this very tensor."""
    statistic, producer = graph.origin(tensor, SAME_VALUE), graph.producer(tensor)

    def after(old: float, new: float) -> float:
        written = Probe(graph, {f"{variable.name}:0": old, statistic: new})(write.input[1])
        return old - written if write.op in DECREMENTS else written

    if producer.op in BATCH_NORMS and "exponential_avg_factor" in producer.attr and port(tensor) in (1, 2):
        # Since TensorFlow 2.2 the operator does the averaging itself, with the variable that it is given.
        given = node_name(graph.origin(producer.input[2 + port(tensor)], SAME_VALUE))
        if given == variable.name and producer.attr["exponential_avg_factor"].f < 1:
            return after(0, 1) == 1
    share = after(0, 1)
    return after(0, 0) == 0 and 0 < share < 1 and math.isclose(share, 1 - after(1, 0), rel_tol=_BESSELS_CORRECTION)


def _debiased(graph: Graph, variable: Node) -> Node:
    """The real variable. With `zero_debias`, the average goes into a helper, which is divided by 1 - decay ** step."""
    for write in (node for node in graph if node.op in _WRITES):
        value = graph.producer(graph.origin(write.input[1]))
        if write.op in DECREMENTS and value.op == "Sub":
            value = graph.producer(graph.origin(value.input[1]))
        if value.op not in DIVISIONS or node_name(graph.origin(value.input[0], SAME_VALUE | _WRITES)) != variable.name:
            continue
        target = graph.producer(graph.origin(write.input[0], GATES))
        if target.op in VARIABLES and any(graph.nodes[name].op == "Pow" for name in graph.ancestors([value.input[1]])):
            return target
    return variable


def _reductions_behind(graph: Graph, tensor: str) -> list[Node]:
    """The reductions that a statistic is made from, by nothing but arithmetic."""

    def operands(name: str) -> list[str]:
        node = graph.nodes[name]
        is_followed = node.op in ("Maximum", "Square", "SquaredDifference", *_AVERAGING)
        return list(map(node_name, data_inputs(node))) if is_followed else []

    nodes = [graph.nodes[name] for name in sorted(reach([node_name(tensor)], operands))]
    return [node for node in nodes if node.op in REDUCTIONS]


def _kept_axes(graph: Graph, statistic: str, reduction: Node) -> tuple[int, ...]:
    if not reduction.attr["keep_dims"].b or graph.producer(statistic).op in ("Squeeze", "Reshape"):
        return ()
    axes = evaluate(graph, reduction.input[1])
    return () if axes is None else tuple((axes.ravel() % (axes.size + 1)).tolist())
