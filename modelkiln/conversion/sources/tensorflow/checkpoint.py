"""A TensorFlow 1 checkpoint, whose graph is a `.meta` or a `.pb` without weights."""

from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.recognise.found import Kind
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.tensorflow.graph.reading.graph_def import read_message
from modelkiln.conversion.sources.tensorflow.meta_graph import load_meta_graph


def load(found: FoundModel, context: Context) -> Source:
    meta_graph = MetaGraphDef()
    read_message(found.main, meta_graph if found.main.kind is Kind.META_GRAPH else meta_graph.graph_def)
    return load_meta_graph(meta_graph, found, context)
