"""A TensorFlow 1 checkpoint, whose graph is a `.meta` or a `.pb` without weights; or a graph with only state."""

from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.recognise.found import Kind
from modelkiln.conversion.recognise.refusals import no_checkpoint
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.tensorflow.graph.reading.graph_def import graph_from_proto, read_message
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import PLAIN_ASSIGNMENTS, VARIABLES
from modelkiln.conversion.sources.tensorflow.graph.structure.variable_uses import writers
from modelkiln.conversion.sources.tensorflow.meta_graph import load_meta_graph


def load(found: FoundModel, context: Context) -> Source:
    meta_graph = MetaGraphDef()
    read_message(found.main, meta_graph if found.main.kind is Kind.META_GRAPH else meta_graph.graph_def)
    if not (found.checkpoint or _has_only_state(graph_from_proto(meta_graph.graph_def))):
        raise no_checkpoint(found.main)
    return load_meta_graph(meta_graph, found, context)


def _has_only_state(graph: Graph) -> bool:
    """Whether a graph is frozen but for its state: it has no saver, and a call can write each of its variables."""
    from_inputs = graph.descendants(node.name for node in graph if node.op == "Placeholder")
    written = writers(graph)
    return not any(node.op.startswith("Restore") for node in graph) and all(
        any(
            write in from_inputs or graph.nodes[write].op not in PLAIN_ASSIGNMENTS
            for write in written.get(node.name, ())
        )
        for node in graph
        if node.op in VARIABLES
    )
