"""ONNX has no bfloat16 convolution before opset 22, and ONNX Runtime cannot run one, so float32 takes its place."""

import numpy as np
import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph

_NARROW, _WIDE = tf.bfloat16.as_datatype_enum, tf.float32.as_datatype_enum


def widen(graph: Graph) -> None:
    """Edits the nodes in place."""
    for node in graph.all_nodes():
        for attribute in node.attr.values():
            if attribute.type == _NARROW:
                attribute.type = _WIDE
            elif attribute.tensor.dtype == _NARROW:
                attribute.tensor.CopyFrom(tf.make_tensor_proto(tf.make_ndarray(attribute.tensor).astype(np.float32)))
            elif _NARROW in attribute.list.type:
                attribute.list.type[:] = [_WIDE if dtype == _NARROW else dtype for dtype in attribute.list.type]
    for function in graph.functions.values():
        for argument in (*function.signature.input_arg, *function.signature.output_arg):
            argument.type = _WIDE if argument.type == _NARROW else argument.type
