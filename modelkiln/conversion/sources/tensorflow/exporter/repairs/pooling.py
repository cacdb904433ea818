"""Pooling."""

import numpy as np

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.exporter.repairs import same_padding
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs


@repairs("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D")
def pooling(site: Site) -> None:
    window, strides = np.array(site.spatial("ksize")), np.array(site.spatial("strides"))
    if site.attribute("ksize")[1 if site.channels_first else -1] > 1:
        _over_channels(site)
    elif site.attribute("padding") == "SAME" and (strides > window).any():
        _with_computed_padding(site, window, strides)
    else:
        site.as_stock()


@repairs("MaxPoolV2")
def pooling_with_settings_as_inputs(site: Site) -> None:
    window, strides = (site.required_constant(name).tolist() for name in site.inputs[1:])
    attributes = {"padding": site.attribute("padding"), "data_format": site.attribute("data_format", "NHWC")}
    pooling(site.as_operator("MaxPool", site.inputs[:1], ksize=window, strides=strides, **attributes))


@repairs("MaxPoolWithArgmax")
def pooling_with_positions(site: Site) -> None:
    """Convert pooling that also gives positions. Padding in the graph would shift them, so that is refused."""
    window, strides = np.array(site.spatial("ksize")), np.array(site.spatial("strides"))
    needs_repair = same_padding.is_left_to_runtime(site, 2) and (strides > window).any()
    if needs_repair and not same_padding.make_explicit(site, window, strides):
        raise ValueError('"same" padding with a stride larger than the window needs a fixed height and width')
    site.as_stock()


def _over_channels(site: Site) -> None:
    """Convert pooling over channels.

    tf2onnx declares a wrong shape for it. TensorFlow allows only whole groups of channels, channels last.
    """
    groups = site.op("Reshape", site.inputs[0], np.array([0, 0, 0, -1, site.attribute("ksize")[-1]], np.int64))
    site.becomes(site.with_axes("ReduceMax", groups, [4], keepdims=0))


def _with_computed_padding(site: Site, window: Array, strides: Array) -> None:
    """Convert pooling with its padding worked out in the graph.

    With a stride larger than the window, ONNX's own "same" padding comes out negative at some sizes.
    """
    count = len(window)
    image = site.to_channels_first(site.inputs[0], count)
    settings = {"kernel_shape": window.tolist(), "strides": strides.tolist()}
    pads = same_padding.computed(site, image, window, strides)
    if site.operator.startswith("Max"):
        lowest = site.number(np.finfo(site.dtype(image)).min)
        result = site.op("MaxPool", site.op("Pad", image, pads, lowest), **settings)
    else:  # Padding does not count towards an average.
        ones = site.op("Expand", site.number(1), site.op("Shape", image))
        result = site.op(
            "Div", *(site.op("AveragePool", site.op("Pad", each, pads), **settings) for each in (image, ones))
        )
    site.becomes(site.to_own_layout(result, count))
