"""Inline function calls, as TensorFlow itself does before it runs a graph."""

from collections.abc import Iterable

from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig
from tensorflow.python.grappler import tf_optimizer

from modelkiln.conversion.sources.tensorflow.graph.nodes import definition, node_name
from modelkiln.conversion.sources.tensorflow.graph.operators import CALLS, PLACEHOLDERS
from modelkiln.conversion.sources.tensorflow.graph.reading import graph_from_proto
from modelkiln.conversion.sources.tensorflow.graph.view import Graph


def inlined(graph: Graph, roots: Iterable[str]) -> Graph:
    """What `roots` need, with calls replaced by their bodies. `If` and `While` stay as they are."""
    kept = sorted(set(map(node_name, roots)))
    graph = graph.pruned(kept)
    operators = {node.op for node in graph.all_nodes()}
    has_unknown_operators = any(definition(operator) is None for operator in operators - graph.functions.keys())
    if has_unknown_operators or not operators & (CALLS | graph.functions.keys()):
        return graph

    request = MetaGraphDef(graph_def=graph.to_proto())
    inputs = [node.name for node in graph if node.op in PLACEHOLDERS]
    request.collection_def["train_op"].node_list.value[:] = [*kept, *inputs]  # How Grappler is told what to keep.
    config = ConfigProto()
    rewrites = config.graph_options.rewrite_options
    rewrites.optimizers.append("function")
    rewrites.min_graph_nodes = -1
    rewrites.function_optimization = RewriterConfig.AGGRESSIVE
    result = graph_from_proto(tf_optimizer.OptimizeGraph(config, request))
    result.stated_shapes = graph.stated_shapes | result.stated_shapes
    return result
