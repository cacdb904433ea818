"""Record the settings that keep the values which the upload gives them, and any doubt about those values."""

import tensorflow as tf

from modelkiln.contract.edits import Edit
from modelkiln.contract.report import Findings
from modelkiln.conversion.sources.tensorflow.graph.analysis.flag_names import value_for_inference
from modelkiln.conversion.sources.tensorflow.graph.analysis.switches import find_flags
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, shape_of
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import GATES, PLACEHOLDERS, VARIABLES

_MAY_SWITCH_TRAINING = " It may be a training switch: it chooses a branch, and the graph has no other switch."


def choose_defaults(graph: Graph, lacks_a_switch: bool, findings: Findings) -> list[Node]:
    """The placeholders that take their defaults. `lacks_a_switch` says that the graph trains, yet showed no switch."""
    suspects = find_flags(graph) if lacks_a_switch else []
    nodes = [node for node in graph if node.op == "PlaceholderWithDefault"]
    for node in nodes:
        default = graph.constant(node.input[0])
        shown = f" of {default}" if default is not None and default.size == 1 else ""
        summary = (
            f"Kept {node.name}:0 at its default{shown}. `constants` sets another value; `inputs` makes it an input."
        )
        doubt = _doubt_about_default(graph, node) or _MAY_SWITCH_TRAINING * (
            node.name in suspects and _is_boolean(node)
        )
        make = Edit.assumed if doubt else Edit.checked
        findings.record(make("constant", summary + doubt, "The graph gives it a default.", [f"{node.name}:0"]))
    for node in (graph.nodes[name] for name in suspects):
        if node.op in VARIABLES and _is_boolean(node):
            reads = [f"{name}:0" for name in _reads_of(graph, node)]
            summary = (
                f"Kept {node.name} as saved.{_MAY_SWITCH_TRAINING} Fix {', '.join(reads)} in `constants` to confirm it."
            )
            findings.record(Edit.assumed("constant", summary, "It is a variable.", reads))
    return nodes


def _is_boolean(node: Node) -> bool:
    return bool(node.attr["dtype"].type == tf.bool)


def _reads_of(graph: Graph, variable: Node) -> list[str]:
    reads = (node for node in graph if node.op == "ReadVariableOp")
    return [node.name for node in reads if graph.origin(node.input[0], GATES) == f"{variable.name}:0"] or [
        variable.name
    ]


def _doubt_about_default(graph: Graph, node: Node) -> str:
    """A sentence on why a default may not be what inference uses, or nothing."""
    default, shape = graph.constant(node.input[0]), shape_of(node.attr["shape"].shape) or []
    if len(shape) > 1 and not any(graph.nodes[name].op in PLACEHOLDERS for name in graph.ancestors([node.name])):
        return " It has the shape of a batch, so it may be an input whose default is a dummy."
    if default is None or default.ndim:
        return ""
    if isinstance(value := default.item(), bytes):
        is_for_training = value_for_inference(value.decode(errors="replace")) is False
    else:
        is_for_training = (suggested := value_for_inference(node.name)) is not None and value == (not suggested)
    return " By its name, that may be the value for training." * is_for_training
