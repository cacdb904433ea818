"""Remove each Unique that only spares an embedding the lookup of one id twice. TensorRT has no such operator."""

import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs
from modelkiln.conversion.sources.tensorflow.graph.structure.splicing import splice

_SEGMENTS = {"SparseSegmentMean", "SparseSegmentSqrtN", "SparseSegmentSum"}
_ELEMENTWISE = {"Cast", "Identity"}


def look_up_repeated_ids(graph: Graph) -> None:
    for node in graph:
        if node.op == "Unique" and _only_spares_lookups(graph, node.name):
            _keep_every_id(graph, node)


def _keep_every_id(graph: Graph, unique: Node) -> None:
    def with_positions(ids: tf.Tensor) -> None:
        tf.identity_n([ids, tf.range(tf.size(ids, tf.as_dtype(unique.attr["out_idx"].type)))])

    splice(graph.scope(), unique, with_positions, [(unique.input[0], unique.attr["T"].type)])


def _only_spares_lookups(graph: Graph, unique: str) -> bool:
    """Whether the distinct ids only pick rows, and those are only spread out again by the ids' positions."""
    consumers = graph.consumers()

    def uses(name: str, output: int = 0) -> list[tuple[str, int]]:
        found: list[tuple[str, int]] = []
        for user in consumers[name]:
            for at in (at for at, tensor in enumerate(data_inputs(user)) if tensor == f"{name}:{output}"):
                found += uses(user.name) if user.op in _ELEMENTWISE and consumers[user.name] else [(user.name, at)]
        return found

    def picks_rows(name: str) -> bool:
        node = graph.nodes[name]
        if node.op == "GatherV2":
            has_batch = "batch_dims" in node.attr and node.attr["batch_dims"].i
            return bool(graph.constant(node.input[2]) == 0 and not has_batch)
        return bool(node.op == "Gather")

    lookups, spreads = uses(unique), uses(unique, 1)
    uses_of_rows = [use for name, _ in lookups for use in uses(name)]
    return (
        all(at == 1 and picks_rows(name) for name, at in lookups)
        and all(at == 1 and (graph.nodes[name].op in _SEGMENTS or picks_rows(name)) for name, at in spreads)
        and sorted(uses_of_rows) == sorted((name, 0) for name, _ in spreads)
    )
