"""A SavedModel from TensorFlow 1 or 2, read as TensorFlow Serving reads it: as a graph with a saver."""

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.conversion.core.names import unknown_name
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.tensorflow.graph.reading.graph_def import read_message
from modelkiln.conversion.sources.tensorflow.meta_graph import load_meta_graph


def load(found: FoundModel, context: Context) -> Source:
    meta_graphs = read_message(found.main, SavedModel()).meta_graphs
    if asked := set(context.options.tag):
        own = [",".join(entry.meta_info_def.tags) for entry in meta_graphs]
        meta_graphs = [entry for entry in meta_graphs if set(entry.meta_info_def.tags) == asked]
        if not meta_graphs:
            raise unknown_name(",".join(context.options.tag), own, "graph with the tags")
    # The plainest serving graph: "serve" alone comes before "serve, gpu", and both before "train".
    chosen = min(
        meta_graphs, key=lambda entry: ("serve" not in entry.meta_info_def.tags, len(entry.meta_info_def.tags))
    )
    if len(meta_graphs) > 1:
        tags = listed(chosen.meta_info_def.tags)
        summary = f"Of the SavedModel's {len(meta_graphs)} graphs, took the one tagged {tags}."
        if list(chosen.meta_info_def.tags) == ["serve"]:
            edit = Edit.inferred("model_choice", summary, "It is the one that TensorFlow Serving loads.")
        else:
            edit = Edit.assumed(
                "model_choice", f"{summary} Set `tag` to choose another.", "None is tagged only for serving."
            )
        context.findings.record(edit)
    return load_meta_graph(chosen, found, context)
