"""A frozen `.pb` or `.pbtxt`."""

from tensorflow.core.framework.graph_pb2 import GraphDef

from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.tensorflow.graph.reading.graph_def import graph_from_proto, read_message
from modelkiln.conversion.sources.tensorflow.graph_loader import Annotations, load_graph


def load(found: FoundModel, context: Context) -> Source:
    return load_graph(graph_from_proto(read_message(found.main, GraphDef())), Annotations(), found, context)
