"""TFLite's own operators and options, where tf2onnx lacks them or reads them wrongly."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto
from tf2onnx import utils

from modelkiln.conversion.sources.tensorflow.exporter.repairs.empty_tensors import may_be_empty
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs

_LARGEST = np.finfo(np.float32).max
_SMALLEST_NORM = 1e-6
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_REACH_INFINITY = {"EXP", "LOG", "POW", "RSQRT"}


@repairs("TFL_GELU")
def gelu(site: Site) -> None:
    (x,) = site.inputs
    if site.attribute("approximate"):
        cubic = site.op("Add", x, site.op("Mul", site.op("Pow", x, site.number(3)), site.number(0.044715)))
        gate = site.op("Tanh", site.op("Mul", cubic, site.number(np.sqrt(2 / np.pi))))
    else:
        gate = site.op("Erf", site.op("Div", x, site.number(np.sqrt(2))))
    site.becomes(site.op("Mul", site.op("Mul", x, site.op("Add", gate, site.number(1))), site.number(0.5)))


@repairs("TFL_RELU_0_TO_1", "TFL_RELU_N1_TO_1")
def relu_to_one(site: Site) -> None:
    site.becomes(site.op("Clip", site.inputs[0], site.number(-1 if "N1" in site.operator else 0), site.number(1)))


@repairs("TFL_SOFTMAX")
def softmax(site: Site) -> None:
    """Convert a softmax. Its `beta` scales the scores, and tf2onnx scales the result."""
    (scores,), beta = site.inputs, site.attribute("beta")
    if beta != 1:
        scores = site.op("Mul", scores, site.number(beta))
    site.graph.copy_shape(site.inputs[0], scores)
    site.as_operator("Softmax", [scores]).as_stock()


@repairs("TFL_L2_NORMALIZATION")
def l2_normalisation(site: Site) -> None:
    """Convert L2 normalisation. TFLite has a floor under the norm, which tf2onnx leaves out."""
    norm = site.with_axes("ReduceL2", site.inputs[0], [-1])
    site.becomes(site.op("Div", site.inputs[0], site.op("Max", norm, site.number(_SMALLEST_NORM))))


@repairs("TFL_EMBEDDING_LOOKUP")
def embedding_lookup(site: Site) -> None:
    ids, table = site.inputs
    site.becomes(site.op("Gather", table, ids))


@repairs("TFL_ToSteps")
def to_steps(site: Site) -> None:
    """Quantise with arithmetic, into a tensor of any type."""
    step, zero, low, high = (np.float32(site.attribute(name)) for name in ("step", "zero", "low", "high"))
    steps = site.op("Add", site.op("Round", site.op("Div", site.inputs[0], step)), zero)
    site.becomes(site.cast(site.op("Clip", steps, low, high), site.dtype(site.node.output[0])))


@repairs("TFL_FromSteps")
def from_steps(site: Site) -> None:
    """Dequantise with arithmetic."""
    step, zero = (np.float32(site.attribute(name)) for name in ("step", "zero"))
    site.becomes(site.op("Mul", site.op("Sub", site.cast(site.inputs[0], np.float32), zero), step))


@repairs("TFL_WHILE")
def loop(site: Site) -> None:
    """Convert a loop. tf2onnx gives each variable the shape of its producer's first result, whichever result it is."""
    for position, tensor in enumerate(site.inputs):
        if (producer := site.producer(tensor)) and producer.output[0] != tensor:
            site.replace_input(position, site.op("Identity", tensor))
    site.as_stock()


@repairs("TFL_REDUCE_MAX", "TFL_REDUCE_MIN")
def extreme(site: Site) -> None:
    """Convert a maximum or a minimum along axes. In TFLite, that of nothing is finite."""
    operator, shape = site.operator[-3:].title(), site.shape(site.node.output[0])
    result = site.stock_op(operator, *site.inputs, shape=shape, keep_dims=site.attribute("keep_dims"))
    if site.dtype(site.inputs[0]) == np.float32 and may_be_empty(site):
        result = site.op(operator, result, -_LARGEST if operator == "Max" else _LARGEST)
    site.becomes(result)


def with_every_activation(separate: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """Extend tf2onnx's splitting off of a fused activation.

    It lacks the clip to ±1. And with no activation, LiteRT's arithmetic still clips to float32's finite range.
    """

    def separate_any(graph: Any, node: Any) -> None:
        activation = node.get_attr_value("fused_activation_function")
        if activation == b"RELU_N1_TO_1":
            node.set_attr("fused_activation_function", "NONE")
            _clip_result(graph, node, 1)
        elif activation in (b"NONE", b"RELU") and _may_be_infinite(graph, node):
            _clip_result(graph, node, _LARGEST)
        separate(graph, node)

    return separate_any


def _may_be_infinite(graph: Any, node: Any) -> bool:
    """Whether arithmetic can give infinity from finite inputs of an ordinary size."""
    if node.type not in _ARITHMETIC or graph.get_dtype(node.output[0]) != TensorProto.FLOAT:
        return False
    return (node.type == "Div" and not node.inputs[1].is_const()) or any(
        np.isinf(operand.get_tensor_value(as_list=False)).any()
        if operand.is_const()
        else operand.type.upper().removeprefix("TFL_") in _REACH_INFINITY
        for operand in node.inputs
    )


def _clip_result(graph: Any, node: Any, limit: float | np.float32) -> None:
    result = node.output[0]
    dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(result))
    bounds = [graph.make_const(utils.make_name("limit"), np.array(each, dtype)).output[0] for each in (-limit, limit)]
    known = {"shapes": [graph.get_shape(result)], "dtypes": [graph.get_dtype(result)]}
    graph.insert_node_on_output(graph.make_node("Clip", [result, *bounds], **known), result)


def keeping_the_bias(convert_dense: Callable[..., None]) -> Callable[..., None]:
    """Flatten a dense layer's input beforehand. Where tf2onnx does that itself, it drops the bias."""

    def convert(graph: Any, node: Any, **settings: Any) -> None:
        if not node.get_attr_value("keep_num_dims") and graph.get_rank(node.input[0]) != 2:
            rows = graph.make_const(utils.make_name("rows"), np.array([-1, graph.get_shape(node.input[1])[1]]))
            graph.replace_input(
                node, node.input[0], graph.make_node("Reshape", [node.input[0], rows.output[0]]).output[0], 0
            )
            node.set_attr("keep_num_dims", 1)
        convert_dense(graph, node, **settings)

    return convert
