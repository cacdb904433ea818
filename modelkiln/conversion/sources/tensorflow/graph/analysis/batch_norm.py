"""Batch normalisation that uses the batch's own statistics, and the moving ones that it could use instead."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from modelkiln.conversion.sources.interface import Array
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    data_inputs,
    edited,
    make_constant,
    make_node,
    node_name,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import (
    BATCH_NORMS,
    DECREMENTS,
    GATES,
    PLAIN_ASSIGNMENTS,
    VARIABLES,
    writes_variable,
)

_READS = {"ReadVariableOp", *GATES}
_AVERAGING = {"Add", "AddV2", "Cast", "Identity", "Mul", "Reshape", "Squeeze", "Sub", *GATES}
_REDUCTIONS = {"Mean", "Sum"}
_MAX_AVERAGING_STEPS = 12


@dataclass(frozen=True)
class BatchStatistic:
    """A fused normalisation with its mean and variance, or one statistic that the graph computes by itself."""

    node: str
    variables: tuple[str, ...]  # Those that hold its moving averages; none if the graph keeps none.


def uses_batch_statistics(graph: Graph, node: Node) -> bool:
    """`tf.nn.moments` has been written in several ways, but always reduces over the first axis."""
    if node.op in BATCH_NORMS:
        return bool(node.attr["is_training"].b)
    if node.op not in _REDUCTIONS or id(graph.nodes.get(node.name)) != id(
        node
    ):  # A function's nodes go by other names.
        return False
    axes = graph.constant(node.input[1])
    return axes is not None and 0 in axes


def find_batch_statistics(graph: Graph, outputs: Collection[str], inputs: Collection[str]) -> list[BatchStatistic]:
    """`graph` still has the nodes that update the moving averages."""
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
    found += [BatchStatistic(name, (variable,)) for name, variable in averaged.items()]

    def inputs_until_averaged(name: str) -> list[str]:
        return [] if name in averaged else [node_name(tensor) for tensor in data_inputs(graph.nodes[name])]

    normalising = reach((name for name in needed if graph.nodes[name].op in ("Rsqrt", "Sqrt")), inputs_until_averaged)
    unaveraged = [node for node in users if node.op in _REDUCTIONS and node.name in normalising - averaged.keys()]
    return found + [BatchStatistic(node.name, ()) for node in unaveraged]


def _own_average(graph: Graph, fused: Node, number: int) -> str | None:
    """Since TensorFlow 2.2 the operator does the averaging itself, and is given the variables."""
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
    """With `zero_debias`, the average goes into a helper named after the real variable, which is derived from it."""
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
    """A moving mean starts as zeros, and a moving variance as ones or zeros."""
    return bool(average.any() and (average != 1).any())


def use_moving_statistics(graph: Graph, statistics: Collection[BatchStatistic], values: Mapping[str, Array]) -> None:
    replacements = []
    for statistic in statistics:
        node, reads = graph.nodes[statistic.node], [_read(graph, variable) for variable in statistic.variables]
        if node.op in BATCH_NORMS:
            replacements.append(edited(node, [*data_inputs(node)[:3], *reads]))
            replacements[-1].attr["is_training"].b = False
        else:
            replacements.append(_in_place_of(graph, node, reads[0], values[statistic.variables[0]]))
    for node in replacements:  # Only now, since one statistic may be computed from another.
        graph.put(node)


def _read(graph: Graph, variable: str) -> str:
    node = graph.nodes[variable]
    if node.op != "VarHandleOp":
        return variable
    read = make_node(f"{variable}/read_for_inference", "ReadVariableOp", [variable], dtype=node.attr["dtype"].type)
    graph.put(read)
    return str(read.name)


def _in_place_of(graph: Graph, statistic: Node, average: str, value: Array) -> Node:
    """The average, in the shape that the statistic has."""
    reduction, shape = _reduction_behind(graph, statistic.name), list(value.shape)
    keeps_axes = reduction and reduction.attr["keep_dims"].b and statistic.op not in ("Squeeze", "Reshape")
    if reduction and keeps_axes and value.ndim == 1 and (axes := graph.constant(reduction.input[1])) is not None:
        shape = [1 if axis in axes else value.size for axis in range(axes.size + 1)]
    target = make_constant(f"{statistic.name}/inference_shape", np.array(shape, np.int32))
    graph.put(target)
    types = {"T": tf.as_dtype(value.dtype).as_datatype_enum, "Tshape": target.attr["dtype"].type}
    return make_node(statistic.name, "Reshape", [average, target.name], **types)


def drop_updates(graph: Graph, variables: Collection[str]) -> None:
    """Stop the outputs from waiting for writes to these variables, which would move them on every run."""
    writes = [
        node.name
        for node in graph
        if writes_variable(node.op) and node_name(graph.origin(node.input[0], _READS)) in variables
    ]
    updates = {f"^{name}" for name in graph.descendants(writes)}
    for node in graph:
        if updates.intersection(node.input):
            graph.put(edited(node, [reference for reference in node.input if reference not in updates]))
