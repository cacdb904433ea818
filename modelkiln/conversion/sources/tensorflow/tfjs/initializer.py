"""Join a graph model's initializer, which fills its lookup tables, to its graph."""

from modelkiln.conversion.sources.tensorflow.graph.reading.inlining import inline_calls
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import edited, node_name, tensor_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import TABLES
from modelkiln.conversion.sources.tensorflow.tfjs.files import Json

_SCOPE = "model_initializer"


def add_initializer(graph: Graph, initializer: Graph, signature: Json, initializer_signature: Json) -> None:
    """From TensorFlow 1, both graphs have a table under one name. From 2, it is an input with a resource id."""
    inline_calls(initializer)
    shared = {node.name for node in initializer if node.op in TABLES and node.name in graph.nodes}

    def moved(reference: str) -> str:
        is_control = reference.startswith("^")
        return reference if node_name(reference) in shared else f"{'^' * is_control}{_SCOPE}/{reference.lstrip('^')}"

    for node in initializer:
        copy = edited(node, list(map(moved, node.input)))
        copy.name = moved(node.name)
        graph.put(copy)
    outputs = (initializer_signature.get("outputs") or {}).values()
    tables = {each["resourceId"]: moved(initializer.origin(each["name"])) for each in outputs if "resourceId" in each}
    for entry in (entry for entry in (signature.get("inputs") or {}).values() if "resourceId" in entry):
        graph.rewire({tensor_name(entry["name"]): tables[entry["resourceId"]]})
        graph.nodes.pop(node_name(entry["name"]), None)
