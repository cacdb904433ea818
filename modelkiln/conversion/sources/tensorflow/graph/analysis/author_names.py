"""Tell a node that its author named from one that TensorFlow did."""

import re

from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node

# What TensorFlow's functions call their nodes, where that is not the operator's name.
_AUTOMATIC_NAMES = {
    *("add", "arg_max", "clip_by_value", "concat", "div", "gather", "matmul", "stack", "strided_slice", "truediv"),
    *("tofloat", "toint32", "toint64", "expanddims", "tensorarraygatherv3", "pred_id", "switch_t", "switch_f"),
    *("logistic_loss", "rgb_to_grayscale", "convert_image", "saturate_cast", "unstack", "labels_stop_gradient"),
    *("control_dependency", "variance", "xentropy", "one_hot", "fraction"),
}


def named_by_author(node: Node) -> bool:
    name = re.sub(r"_\d+$", "", node.name.rpartition("/")[2]).lower()
    return name not in _AUTOMATIC_NAMES and name not in (node.op.lower(), re.sub(r"V\d$", "", node.op).lower())
