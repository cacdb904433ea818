"""Run QuantizeAndDequantizeV2 and V4 with a given range for each channel, which today's kernel refuses.

V3 has the same arithmetic and takes such ranges. It differs only in that its number of bits is an input.
"""

import numpy as np

from modelkiln.contract.edits import Edit
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, edited, make_constant, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.splicing import rewrite_each

_REFUSING = {"QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4"}


def as_third_version(graph: Graph) -> None:
    rewrite_each(graph, _REFUSING, _replace)


def about_channel_ranges(graph: Graph) -> list[Edit]:
    """The edit that `as_third_version` makes to the original, if it makes one."""
    names = [node.name for node in graph.all_nodes() if _has_channel_ranges(node)]
    summary = "The original runs its quantisers with a range for each channel as QuantizeAndDequantizeV3."
    evidence = "That operator has the same arithmetic, and this TensorFlow refuses such ranges in V2 and V4."
    return [Edit.inferred("compatibility", summary, evidence, names).on_both_sides()] if names else []


def _has_channel_ranges(node: Node) -> bool:
    if node.op not in _REFUSING or "axis" not in node.attr or "range_given" not in node.attr:
        return False
    rounds_up = "round_mode" in node.attr and node.attr["round_mode"].s == b"HALF_UP"
    return bool(node.attr["axis"].i >= 0 and node.attr["range_given"].b and not rounds_up)


def _replace(scope: Scope, node: Node) -> None:
    if not _has_channel_ranges(node):
        return
    count = np.array(node.attr["num_bits"].i if "num_bits" in node.attr else 8, np.int32)
    # The control dependency puts it in the same TensorFlow 1 branch or loop as the values.
    bits = make_constant(f"{node.name}/bits", count, [] if scope.in_function else [f"^{node_name(node.input[0])}"])
    third = edited(node, [*node.input[:3], bits.name, *node.input[3:]], "QuantizeAndDequantizeV3")
    for name in ("num_bits", "round_mode"):
        third.attr.pop(name, None)
    scope.nodes |= {bits.name: bits, third.name: third}
