"""Operators that ONNX defines otherwise for a tensor with nothing in it, such as a selection that found nothing."""

import numpy as np

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.exporter.repairs.integers import exact_sum, may_exceed_float64
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs

_SELECTIONS = {"Compress", "NonMaxSuppression", "NonZero"}
_ALLOW_ZERO_SINCE = 14
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


@repairs("Reshape")
def reshape(site: Site) -> None:
    """Convert Reshape. To ONNX a size of 0 means the input's size on that axis, unless it is told otherwise."""
    sizes = site.constant(site.inputs[1])
    has_zero = may_be_empty(site) if sizes is None else 0 in sizes
    site.as_stock()
    if has_zero and site.opset >= _ALLOW_ZERO_SINCE and site.node.type == "Reshape":
        site.node.set_attr("allowzero", 1)


@repairs("StridedSlice")
def backward_slice(site: Site) -> None:
    """Convert a slice. One that runs backwards from before the start is empty, and ONNX gives the first element."""
    masks = {name: site.attribute(name, 0) for name in _MASKS}
    (values, begin, _, strides), op = site.inputs, site.op
    steps, starts = site.constant(strides), site.constant(begin)
    others = masks["begin_mask"] | masks["ellipsis_mask"] | masks["new_axis_mask"] | masks["shrink_axis_mask"]
    entries = [at for at, step in enumerate(() if steps is None else steps) if step < 0 and not others >> at & 1]
    entries = [at for at in entries if starts is None or starts[at] < -1]
    if steps is None or not entries:
        site.as_stock()
        return

    def axis(entry: int, lacking: int) -> Array:
        """The entry's axis in a tensor that has none for the entries in the mask `lacking`."""
        present = [at for at in range(len(steps)) if not lacking >> at & 1]
        return np.array([present.index(entry) - len(present) * (0 < masks["ellipsis_mask"] < 1 << entry)])

    result = site.stock_op(site.operator, *site.inputs, shape=site.shape(site.node.output[0]), **masks)
    for at in entries:
        size = op("Gather", op("Shape", values), axis(at, masks["new_axis_mask"]))
        start = op("Gather", site.cast(begin, np.int64), np.array([at]))
        most = op("Where", op("Less", op("Add", start, size), np.int64(0)), np.array([0]), size)
        result = op("Slice", result, np.array([0]), most, axis(at, masks["shrink_axis_mask"]))
    site.becomes(result)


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
