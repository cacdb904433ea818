"""Convolutions, plain and transposed."""

import numpy as np

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.exporter.repairs import same_padding
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Operand, Site, repairs
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import TRANSPOSED_CONVOLUTIONS


@repairs("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def convolution(site: Site) -> None:
    """Convert a convolution.

    At free sizes tf2onnx leaves "same" padding to the runtime. ONNX Runtime cannot do that with dilation, and shifts
    the window where the stride is larger than the kernel.
    """
    strides = np.array(site.spatial("strides"))
    dilations = np.array(site.spatial("dilations") if site.attribute("dilations") else 1)
    if same_padding.is_left_to_runtime(site, len(strides)):
        reach = (np.array(site.sizes(site.inputs[1])[: len(strides)]) - 1) * dilations + 1
        needs_repair = reach.min() > 0 and (dilations.max() > 1 or (strides > reach).any())
        if needs_repair and not same_padding.make_explicit(site, reach, strides):
            _pad_beforehand(site, reach, strides)
    site.as_stock()


def _pad_beforehand(site: Site, reach: Array, strides: Array) -> None:
    count, shape = len(strides), site.sizes(site.inputs[0])
    image = site.to_channels_first(site.inputs[0], count)
    padded = site.to_own_layout(site.op("Pad", image, same_padding.computed(site, image, reach, strides)), count)
    channels = [shape[1], *[-1] * count] if site.channels_first else [*[-1] * count, shape[-1]]
    site.graph.set_shape(padded, [shape[0], *channels])
    site.replace_input(0, padded)
    site.node.set_attr("padding", "VALID")


@repairs("ExtractImagePatches")
def patches(site: Site) -> None:
    """Convert the extraction of image patches.

    tf2onnx needs a fixed batch for these. They are a convolution whose kernel picks one pixel for each channel.
    """
    channels = site.sizes(site.inputs[0])[-1]
    if channels < 0:
        raise ValueError("the number of channels must be fixed")
    height, width = site.spatial("ksizes")
    kernel = np.eye(height * width * channels, dtype=site.dtype(site.inputs[0])).reshape(height, width, channels, -1)
    attributes = {name: site.attribute(name) for name in ("strides", "padding")}
    convolution(
        site.as_operator(
            "Conv2D", [site.inputs[0], kernel], **attributes, dilations=site.attribute("rates"), data_format="NHWC"
        )
    )


@repairs(*TRANSPOSED_CONVOLUTIONS)
def transposed_convolution(site: Site) -> None:
    """Convert a transposed convolution.

    tf2onnx writes negative padding for a stride larger than the kernel, and at free sizes pads after the bias.
    """
    wanted, kernel, image, *bias = site.inputs  # TFLite has the bias in the same operator.
    strides, dilations = (
        np.array(site.spatial("strides")),
        np.array(site.spatial("dilations") if site.attribute("dilations") else 1),
    )
    dilations = np.broadcast_to(dilations, strides.shape)
    count = len(strides)
    window = np.array(site.sizes(kernel)[:count])
    reach = (window - 1) * dilations + 1
    axes = np.arange(count) + (2 if site.channels_first else 1)
    given, asked = (np.array(site.shape(name) or [-1] * (count + 2))[axes] for name in (image, site.node.output[0]))

    def convolved(**padding: list[int]) -> str:
        weights, groups = _transposing_weights(site, count)
        settings = {"kernel_shape": window.tolist(), "strides": strides.tolist(), "dilations": dilations.tolist()}
        return site.op("ConvTranspose", site.to_channels_first(image, count), weights, **settings, **padding, **groups)

    is_same = site.attribute("padding") == "SAME"
    explicit = np.array(site.attribute("explicit_paddings") or [0, 0] * (count + 2))[2 * axes]
    if min(*given, *asked) > 0:
        surplus = (given - 1) * strides + reach - asked
        before = np.maximum(surplus, 0) // 2 if is_same else explicit
        after = surplus - before
        result = convolved(
            pads=[*before.tolist(), *np.maximum(after, 0).tolist()], output_padding=np.maximum(-after, 0).tolist()
        )
    else:
        # Make the largest result that any size could need, then cut out the one that is asked for.
        largest = convolved(output_padding=(strides - 1).tolist())
        # The batch and the channels may be left out of the sizes.
        size = site.op(
            "Gather", site.cast(wanted, np.int64), np.arange(count) if site.shape(wanted) == [count] else axes
        )
        start: Operand = explicit
        if is_same:
            made = site.op("Gather", site.op("Shape", largest), np.arange(count) + 2)
            excess = site.op("Sub", site.op("Sub", made, strides - 1), size)
            start = site.op("Div", site.op("Add", excess, site.op("Abs", excess)), np.int64(4))  # max(excess, 0) // 2
        result = site.op("Slice", largest, start, site.op("Add", start, size), np.arange(count) + 2)
    result = site.to_own_layout(result, count)
    site.becomes(site.op("Add", result, *bias) if bias else result)


def _transposing_weights(site: Site, count: int) -> tuple[Operand, dict[str, int]]:
    """The kernel as ConvTranspose takes it, and the attribute for its groups if it has any."""
    kernel, order = site.inputs[1], [count + 1, count, *range(count)]
    known = site.constant(kernel)
    if not site.operator.startswith("Depthwise"):
        return site.op("Transpose", kernel, perm=order) if known is None else known.transpose(order), {}
    *window, channels, _ = site.sizes(kernel)
    folded = site.op("Reshape", kernel, np.array([*window, 1, -1]))
    return site.op("Transpose", folded, perm=order), {"group": channels}
