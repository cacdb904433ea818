"""Integer arithmetic that tf2onnx does in float32, or ONNX Runtime in float64. Either changes large values."""

import functools

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Operand, Site, repairs

_WIDE = (np.int32, np.int64)
_EXTREMES_SINCE = _OR_EQUAL_SINCE = 12
_HALF_WORD = np.int64(2**32)
_MOST_FACTORS = 16


@repairs("Greater", "Less")
def strict_order(site: Site) -> None:
    if site.dtype(site.inputs[0]) in (*_WIDE, np.uint32):
        site.becomes(site.op(site.operator, *(_signed(site, name) for name in site.inputs)))
    else:
        site.as_stock()


@repairs("GreaterEqual", "LessEqual")
def order(site: Site) -> None:
    """Convert >= and <=. Before ONNX had them, tf2onnx negates the opposite test, which is also wrong for NaN."""
    if site.opset >= _OR_EQUAL_SINCE:
        site.as_stock()
        return
    operands = [_signed(site, name) for name in site.inputs]
    site.becomes(site.op("Or", site.op(site.operator.removesuffix("Equal"), *operands), site.op("Equal", *operands)))


def _signed(site: Site, tensor: str) -> str:
    """The tensor in a type that every runtime can compare. tf2onnx also mixes int32 and int64 in a loop's condition."""
    return tensor if site.dtype(tensor).kind == "f" else site.cast(tensor, np.int64)


@repairs("Maximum", "Minimum")
def extreme(site: Site) -> None:
    """Convert a maximum or a minimum, which ONNX has had for integers only since opset 12."""
    first, second = site.inputs
    if site.opset >= _EXTREMES_SINCE or site.dtype(first) not in _WIDE:
        site.as_stock()
        return
    test = site.op("Greater" if site.operator == "Maximum" else "Less", first, second)
    site.becomes(site.op("Where", test, first, second))


@repairs("Relu")
def relu(site: Site) -> None:
    if site.dtype(site.inputs[0]) in _WIDE:
        extreme(site.as_operator("Maximum", [site.inputs[0], site.number(0)]))
    else:
        site.as_stock()


@repairs("TopKV2")
def top_k(site: Site) -> None:
    values, count = site.inputs
    if site.dtype(values) not in (*_WIDE, np.float64):
        site.as_stock()
        return
    count = site.op("Reshape", site.cast(count, np.int64), np.array([1]))
    found = site.graph.make_node("TopK", [values, count], output_count=2, op_name_scope=site.node.name).output
    site.becomes(found[0], site.op("Cast", found[1], to=site.graph.get_dtype(site.node.output[1])))


@repairs("Pow")
def power(site: Site) -> None:
    """Convert a power, for integers by repeated squaring."""
    base, exponent = site.inputs
    if site.dtype(base) not in _WIDE:
        site.as_stock()
        return
    op, one, two, known = site.op, site.number(1), site.number(2), site.constant(exponent)
    largest = np.iinfo(site.dtype(base)).max if known is None else int(known.max(initial=1))
    result: Operand = one
    for _ in range(largest.bit_length()):
        result = op("Mul", result, op("Where", op("Equal", op("Mod", exponent, two), one), base, one))
        base, exponent = op("Mul", base, base), op("Div", exponent, two)
    site.becomes(result)


def may_exceed_float64(site: Site) -> bool:
    return site.dtype(site.inputs[0]) == np.int64 and not _is_widened(site)


def _is_widened(site: Site) -> bool:
    """Whether the first input is merely a narrower integer or a mask that was cast to its type."""
    producer = site.producer(site.inputs[0])
    if producer is None or producer.type != "Cast":
        return False
    before = site.dtype(producer.input[0])
    return before.kind in "biu" and before.itemsize < site.dtype(site.inputs[0]).itemsize


def exact_sum(site: Site) -> str:
    """Add the node's reduction as a sum of int64 values, with their upper and lower halves summed apart."""
    values, axes = site.inputs
    upper = site.op("Div", values, _HALF_WORD)
    lower = site.op("Sub", values, site.op("Mul", upper, _HALF_WORD))
    settings = {"shape": site.shape(site.node.output[0]), "keep_dims": site.attribute("keep_dims", 0)}
    upper, lower = (site.stock_op("Sum", half, axes, **settings) for half in (upper, lower))
    return site.op("Add", site.op("Mul", upper, _HALF_WORD), lower)


@repairs("Sum")
def total(site: Site) -> None:
    """Convert a sum. One that overflows int32 wraps round in TensorFlow, and saturates in ONNX Runtime."""
    values, axes = site.inputs[0], site.constant(site.inputs[1])
    if may_exceed_float64(site):
        site.becomes(exact_sum(site))
    elif site.dtype(values) == np.int32 and not _is_widened(site) and axes is not None and axes.size:
        wide, keeps = site.cast(values, np.int64), int(site.attribute("keep_dims", 0))
        site.becomes(site.cast(site.with_axes("ReduceSum", wide, axes.ravel().tolist(), keepdims=keeps), np.int32))
    else:
        site.as_stock()


@repairs("Prod")
def product(site: Site) -> None:
    """Convert a product, for int64 along one short axis as a chain of multiplications."""
    values, axes, shape = site.inputs[0], site.constant(site.inputs[1]), site.shape(site.inputs[0])
    count = shape[axes.item()] if shape and axes is not None and axes.size == 1 else 0
    if axes is None or not 0 < count <= _MOST_FACTORS or not may_exceed_float64(site):
        site.as_stock()
        return
    positions = np.arange(count)[:, None] if site.attribute("keep_dims") else np.arange(count)
    factors = [site.op("Gather", values, position, axis=axes.item()) for position in positions]
    site.becomes(functools.reduce(functools.partial(site.op, "Mul"), factors))
