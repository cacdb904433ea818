"""TensorFlow's "same" padding, for the cases in which ONNX's `auto_pad` gives another result.

The total is reach - 1 - (size - 1) % stride, and never below zero. ONNX leaves out that last condition.
"""

import numpy as np

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site


def is_left_to_runtime(site: Site, axes: int) -> bool:
    """Whether tf2onnx would write `auto_pad`, as it does for "same" padding at free sizes."""
    if site.attribute("padding") != "SAME" or len(site.shape(site.inputs[0]) or ()) != axes + 2:
        return False
    return bool(min(*_spatial_sizes(site, site.inputs[0], axes), *_spatial_sizes(site, site.node.output[0], axes)) < 0)


def make_explicit(site: Site, reach: Array, strides: Array) -> bool:
    """Give the node fixed padding if one amount is right at every size. Returns whether it is."""
    sizes = _spatial_sizes(site, site.inputs[0], len(strides))
    # A window of one or two never has padding before it, and padding after it that no window reaches does no harm.
    if not ((sizes > 0) | (strides == 1) | (reach <= 2)).all():
        return False
    totals = np.maximum(reach - 1 - np.where(sizes > 0, (sizes - 1) % strides, 0), 0)
    pairs = [int(amount) for total in totals for amount in (total // 2, total - total // 2)]
    site.node.set_attr("padding", "EXPLICIT")
    site.node.set_attr("explicit_paddings", [0, 0, 0, 0, *pairs] if site.channels_first else [0, 0, *pairs, 0, 0])
    return True


def computed(site: Site, image: str, reach: Array, strides: Array) -> str:
    """Add nodes that work out the amounts for a Pad of `image`, whose channels are first."""
    sizes = site.op("Gather", site.op("Shape", image), np.arange(len(strides)) + 2)
    short = site.op("Sub", reach - 1, site.op("Mod", site.op("Sub", sizes, np.int64(1)), strides))
    total = site.op("Div", site.op("Add", short, site.op("Abs", short)), np.int64(2))
    before, unpadded = site.op("Div", total, np.int64(2)), np.zeros(2, np.int64)
    return site.op("Concat", unpadded, before, unpadded, site.op("Sub", total, before), axis=0)


def _spatial_sizes(site: Site, tensor: str, axes: int) -> Array:
    shape = site.shape(tensor) or [-1] * (axes + 2)
    return np.array(shape[2:] if site.channels_first else shape[1:-1])
