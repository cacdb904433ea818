"""Sigmoids whose small values matter.

ONNX Runtime's Sigmoid is right only to about 1e-7, and is 0 below about -18. That is harmless until a logarithm, a
root or a division magnifies it, so only there is the sigmoid written out.
"""

from typing import Any

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs

_MAGNIFIES = {"Inv", "Log", "Reciprocal", "Rsqrt", "Sqrt", "TFL_L2_NORMALIZATION"}
_DIVISIONS = {"Div", "DivNoNan", "RealDiv"}
# A tiny operand can make their result tiny.
_KEEPS_SMALL = {
    *("Cast", "Concat", "ConcatV2", "DepthToSpace", "ExpandDims", "Flatten", "GatherNd", "GatherV2", "Identity"),
    *("MirrorPad", "Pack", "Pad", "PadV2", "Reshape", "ReverseV2", "Select", "SelectV2", "Slice", "Split", "SplitV"),
    *("Squeeze", "StopGradient", "StridedSlice", "Tile", "TopKV2", "Transpose", "Unpack", "TFL_CONCATENATION"),
    *("Abs", "Add", "AddN", "AddV2", "ClipByValue", "Maximum", "Minimum", "Mul", "Neg", "Pow", "Square", *_DIVISIONS),
    *("AvgPool", "Cumprod", "Cumsum", "Max", "MaxPool", "Mean", "Min", "Prod", "Sum"),
    *("ResizeBilinear", "ResizeNearestNeighbor", "TFL_RESIZE_NEAREST_NEIGHBOR", "TFL_RELU_0_TO_1"),
}


@repairs("Sigmoid")
def sigmoid(site: Site) -> None:
    if not _is_magnified(site):
        site.as_stock()
        return
    site.becomes(site.op("Reciprocal", site.op("Add", site.op("Exp", site.op("Neg", site.inputs[0])), site.number(1))))


def _is_magnified(site: Site) -> bool:
    pending, seen = list(site.node.output), set()
    while pending:
        tensor = pending.pop()
        for user in site.graph.find_output_consumers(tensor):
            if _magnifies(site, user, tensor):
                return True
            is_swish = user.type == "Mul" and site.inputs[0] in user.input  # Runtimes have a fast kernel for it.
            is_complement = user.type == "Sub" and site.constant(user.input[0]) is not None
            if (user.type in _KEEPS_SMALL or is_complement) and not is_swish and user.name not in seen:
                seen.add(user.name)
                pending += user.output
    return False


def _magnifies(site: Site, user: Any, tensor: str) -> bool:
    if user.type == "Pow" and user.input[0] == tensor:
        exponent = site.constant(user.input[1])
        return exponent is None or bool((exponent < 1).any())
    return user.type in _MAGNIFIES or (user.type in (*_DIVISIONS, "Xlogy") and user.input[1] == tensor)
