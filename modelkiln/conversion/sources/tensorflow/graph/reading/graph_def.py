"""Turn a file's graph into one that today's TensorFlow can import, changing no arithmetic."""

from collections.abc import Iterable
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.recognise.sniff import is_text_message
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, definition, edited, node_name, shape_of
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import writes_variable

# Colocation, and shapes that today's inference may contradict.
_ANNOTATIONS = ("_class", "_output_shapes", "_lower_using_switch_merge", "_XlaMustCompile")
_BY_VALUE = {
    "RefSwitch": "Switch",
    "RefEnter": "Enter",
    "RefIdentity": "Identity",
    "AssignSub": "Sub",
    "AssignAdd": "Add",
}
_REFERENCE_OUTPUTS = {"Variable", "VariableV2", "TemporaryVariable", *_BY_VALUE}


def read_message(file: File, message: Message) -> Any:
    content = file.path.read_bytes()
    try:
        if is_text_message(content):
            text_format.Parse(content.decode("utf-8-sig"), message, allow_unknown_field=True)
        else:
            message.ParseFromString(content)
    except (DecodeError, text_format.ParseError, UnicodeDecodeError) as error:
        raise file.damaged(gist(error, limit=200)) from error
    return message


def graph_from_proto(proto: Any) -> Graph:
    """Takes over `proto`, and edits it."""
    stated = {
        f"{node.name}:{number}": shape_of(shape)
        for node in proto.node
        if "_output_shapes" in node.attr
        for number, shape in enumerate(node.attr["_output_shapes"].list.shape)
    }
    functions = {function.signature.name: function for function in proto.library.function}
    graph = Graph({node.name: node for node in proto.node}, functions, proto.versions.producer, stated)
    for node in graph.all_nodes():
        _normalise(node)
    for function in functions.values():
        # They mark a Keras RNN as replaceable by cuDNN's, and keep it from being inlined.
        _drop(function.attr, ("api_implements", "_noinline", "_XlaMustCompile"))
    if missing := sorted({node_name(name) for node in graph for name in node.input} - graph.nodes.keys()):
        message = f"The graph refers to nodes that it does not have, as if cut short: {listed(missing)}."
        raise ModelkilnError("corrupt_model", message, "Copy or save it again, and upload that.")
    return graph


def _normalise(node: Node) -> None:
    node.device = ""
    node.ClearField("experimental_debug_info")
    _drop(node.attr, _ANNOTATIONS)
    for attribute in getattr(definition(node.op), "attr", ()):
        if attribute.name not in node.attr and attribute.HasField("default_value"):
            node.attr[attribute.name].CopyFrom(attribute.default_value)


def _drop(attributes: Any, names: Iterable[str]) -> None:
    for name in names:
        if name in attributes:
            del attributes[name]


def _gives_a_reference(node: Node) -> bool:
    return node.op in _REFERENCE_OUTPUTS or writes_variable(node.op)


def mend_references(graph: Graph) -> None:
    """Make operators that need a variable work on a constant.

    Freezing turns variables into constants, and leaves behind operators that need a variable.
    """
    for node in graph.ordered():
        needs_variable = node.op in _BY_VALUE or node.op == "Assign"
        if not needs_variable or _gives_a_reference(graph.producer(node.input[0])):
            continue
        mended = (
            edited(node, node.input[1:], "Identity") if node.op == "Assign" else edited(node, None, _BY_VALUE[node.op])
        )
        _drop(mended.attr, ("use_locking", "validate_shape"))
        graph.put(mended)
