"""Operators that ONNX defines otherwise for a tensor with nothing in it, such as a selection that found nothing."""

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.integers import exact_sum, may_exceed_float64
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import ALLOW_ZERO_SINCE, Site, repairs

# A signal that is shorter than its frame has no frames to transform.
_SELECTIONS = {"Compress", "Fourier", "NonMaxSuppression", "NonZero"}


@repairs("Reshape")
def reshape(site: Site) -> None:
    """Convert Reshape. To ONNX a size of 0 means the input's size on that axis, unless it is told otherwise."""
    sizes = site.constant(site.inputs[1])
    has_zero = may_be_empty(site) if sizes is None else 0 in sizes
    site.as_stock()
    if has_zero and site.opset >= ALLOW_ZERO_SINCE and site.node.type == "Reshape":
        site.node.set_attr("allowzero", 1)


@repairs("Mean")
def mean(site: Site) -> None:
    """Convert Mean. That of nothing is NaN in TensorFlow and 0 in ONNX Runtime, which also rounds large integers."""
    values, axes = site.inputs
    dtype = site.dtype(values)
    if may_exceed_float64(site):
        total = exact_sum(site)
    elif dtype in (np.float32, np.float64) and may_be_empty(site):
        shape = site.shape(site.node.output[0])
        total = site.stock_op("Sum", values, axes, shape=shape, keep_dims=site.attribute("keep_dims", 0))
    else:
        site.as_stock()
        return
    sizes = site.op("Gather", site.op("Shape", values), site.op("Reshape", axes, np.array([-1])))
    site.becomes(site.op("Div", total, site.cast(site.op("ReduceProd", sizes, keepdims=0), dtype)))


def may_be_empty(site: Site) -> bool:
    """Whether the first input has a free size that may come from a selection."""
    pending, seen = [site.inputs[0]], set()
    while pending:
        tensor = pending.pop()
        node, shape = site.producer(tensor), site.shape(tensor)
        if node is None or tensor in seen or (shape is not None and min(shape, default=1) > 0):
            continue
        if node.type in _SELECTIONS:
            return True
        seen.add(tensor)
        pending += filter(None, node.input)
    return False
