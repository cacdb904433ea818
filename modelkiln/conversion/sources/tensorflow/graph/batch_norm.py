"""Batch normalisation that uses the batch's own statistics, and the moving ones that it could use instead."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from modelkiln.conversion.sources.interface import Array
from modelkiln.conversion.sources.tensorflow.graph.nodes import (
    Node,
    data_inputs,
    edited,
    make_constant,
    make_node,
    node_name,
)
from modelkiln.conversion.sources.tensorflow.graph.operators import (
    BATCH_NORMS,
    DECREMENTS,
    GATES,
    PLAIN_ASSIGNMENTS,
    VARIABLES,
    writes_variable,
)
from modelkiln.conversion.sources.tensorflow.graph.view import Graph

_READS = {"ReadVariableOp", *GATES}
_AVERAGING = {"Add", "AddV2", "Cast", "Identity", "Mul", "Reshape", "Squeeze", "Sub", *GATES}
_MAX_AVERAGING_STEPS = 12


@dataclass(frozen=True)
class BatchStatistics:
    """One normalisation: its mean and variance tensors, each with the variable that averages it, if any."""

    node: str
    tensors: tuple[str, str]
    variables: tuple[str, str] | None


def uses_batch_statistics(graph: Graph, node: Node) -> bool:
    if node.op in BATCH_NORMS:
        return bool(node.attr["is_training"].b)
    return _mean_under(graph, node) is not None


def _mean_under(graph: Graph, variance: Node) -> str | None:
    """If the node is the variance of `tf.nn.moments` over the batch, the mean that goes with it."""
    if variance.op != "Mean" or variance.name not in graph.nodes:
        return None
    squares, axes = graph.producer(variance.input[0]), graph.constant(variance.input[1])
    if squares.op != "SquaredDifference" or axes is None or 0 not in axes:
        return None
    mean = graph.origin(squares.input[1])
    return mean if graph.producer(mean).op == "Mean" else None


def find_batch_statistics(graph: Graph, needed: Collection[str]) -> list[BatchStatistics]:
    """`graph` still has the nodes that update the moving averages; `needed` are those that the outputs need."""
    averages = dict(_moving_averages(graph))
    found = []
    for node in graph:
        if node.name in needed and uses_batch_statistics(graph, node):
            mean = _mean_under(graph, node)
            tensors = (mean, f"{node.name}:0") if mean else (f"{node.name}:1", f"{node.name}:2")
            first, second = (averages.get(tensor) for tensor in tensors)
            found.append(BatchStatistics(node.name, tensors, (first, second) if first and second else None))
    return found


def _moving_averages(graph: Graph) -> Iterator[tuple[str, str]]:
    """Each tensor that is averaged into a variable, with that variable."""
    for node in graph:
        if node.op not in DECREMENTS | PLAIN_ASSIGNMENTS:
            continue
        variable = graph.producer(graph.origin(node.input[0], GATES))
        # A zero-debiased average keeps a helper variable, which is not the average itself.
        if variable.op not in VARIABLES or variable.name.endswith("/biased"):
            continue
        terms = [data_inputs(node)[1]]
        for _ in range(_MAX_AVERAGING_STEPS):
            producers = [(tensor, graph.producer(tensor)) for tensor in terms]
            yield from ((tensor, variable.name) for tensor, source in producers if source.op in ("Mean", *BATCH_NORMS))
            terms = [name for _, source in producers if source.op in _AVERAGING for name in data_inputs(source)]


def were_trained(mean: Array, variance: Array) -> bool:
    return bool(mean.any() or (variance != variance.flat[0]).any() or variance.flat[0] not in (0, 1))


def use_moving_statistics(graph: Graph, norms: Collection[BatchStatistics], values: Mapping[str, Array]) -> None:
    for norm in norms:
        assert norm.variables
        node = graph.nodes[norm.node]
        reads = [_read(graph, variable) for variable in norm.variables]
        if node.op in BATCH_NORMS:
            inference = edited(node, [*data_inputs(node)[:3], *reads])
            inference.attr["is_training"].b = False
            graph.put(inference)
            continue
        for tensor, read, variable in zip(norm.tensors, reads, norm.variables, strict=True):
            _replace_reduction(graph, graph.producer(tensor), read, values[variable].size)


def _read(graph: Graph, variable: str) -> str:
    node = graph.nodes[variable]
    if node.op != "VarHandleOp":
        return variable
    read = make_node(f"{variable}/read_for_inference", "ReadVariableOp", [variable], dtype=node.attr["dtype"].type)
    graph.put(read)
    return str(read.name)


def _replace_reduction(graph: Graph, reduction: Node, statistic: str, size: int) -> None:
    axes = graph.constant(reduction.input[1])
    assert axes is not None
    shape = [1 if axis in axes else size for axis in range(axes.size + 1)] if reduction.attr["keep_dims"].b else [size]
    target = make_constant(f"{reduction.name}/inference_shape", np.array(shape, np.int32))
    graph.put(target)
    graph.put(
        make_node(
            reduction.name,
            "Reshape",
            [statistic, target.name],
            T=reduction.attr["T"].type,
            Tshape=target.attr["dtype"].type,
        )
    )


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
