"""The attributes, types and operands that TensorRT refuses in operators that it otherwise has."""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from modelkiln.conversion.core.operators import RECURRENT, constant, input_at

_MAX_TOP_K = 3840
_MAX_SPATIAL_AXES = 3
_FLOATS_ONLY = {"Einsum", "Gemm", "MatMul", "PRelu"}
_REFUSED_TYPES = {"Clip": {"INT8"}, "Range": {"FLOAT16", "BFLOAT16"}, "ReduceMax": {"BOOL"}, "ReduceMin": {"BOOL"}}
# The parser refuses a further output even if nothing uses it.
_FIRST_OUTPUT_ONLY = {"Attention", "BatchNormalization", "LayerNormalization", "MaxPool"}
_CONSTANT_OPERANDS = {"STFT": {1: "step", 2: "window"}, "Squeeze": {1: "axes"}, "Unsqueeze": {1: "axes"}}
_RESIZED_AXES = {"linear": 3, "cubic": 2}  # Counted from the last.


def exceeded_limits(node: ir.Node) -> Iterator[str]:
    """A sentence for each limit that the node is past."""
    kind, first = node.op_type, input_at(node, 0)
    if first is not None and first.dtype is not None:
        is_refused = first.dtype.name in _REFUSED_TYPES.get(kind, ())
        if is_refused or (kind in _FLOATS_ONLY and first.dtype.is_integer()):
            yield f"TensorRT's {kind} takes no {first.dtype.name.lower()} tensors."
    if kind in _FIRST_OUTPUT_ONLY and any(value.name for value in node.outputs[1:]):
        yield f"TensorRT's {kind} gives only its first output."
    for position, operand in ({1: "axes"} if kind.startswith("Reduce") else _CONSTANT_OPERANDS.get(kind, {})).items():
        if _is_computed(input_at(node, position)):
            yield f"TensorRT needs the {operand} of {kind} to be constant."
    if rule := _RULES.get(kind):
        yield from rule(node)


def reduces(scatter: ir.Node) -> bool:
    return scatter.attributes.get_string("reduction", "none") != "none"


def _is_computed(value: ir.Value | None) -> bool:
    return value is not None and constant(value) is None


def _shape(node: ir.Node, position: int) -> list[int | None]:
    """An input's fixed sizes. The list is empty if its rank is unknown."""
    value = input_at(node, position)
    sizes = () if value is None or value.shape is None else value.shape
    return [size if isinstance(size, int) else None for size in sizes]


def _attention(node: ir.Node) -> Iterator[str]:
    settings, keys, values = node.attributes, _shape(node, 1), _shape(node, 2)
    if settings.get_float("softcap") or "softmax_precision" in settings:
        yield "TensorRT's Attention has no `softcap` and no `softmax_precision`."
    if settings.get_int("is_causal") and input_at(node, 3) is not None:
        yield "TensorRT's Attention is either causal or masked, not both."
    if keys and values and keys[-1] and values[-1] and keys[-1] != values[-1]:
        yield "TensorRT's Attention needs keys and values of the same size."


def _dropout(node: ir.Node) -> Iterator[str]:
    training = input_at(node, 2)
    if _is_computed(training) or constant(training):
        yield "TensorRT has no Dropout in training mode."


def _eye_like(node: ir.Node) -> Iterator[str]:
    if None in _shape(node, 0):
        yield "TensorRT's EyeLike needs fixed sizes."


def _lp_norm(node: ir.Node) -> Iterator[str]:
    if node.attributes.get_int("p", 2) not in (1, 2):
        yield "TensorRT supports only norms with `p` of 1 or 2."
    yield from _window(node)


def _lrn(node: ir.Node) -> Iterator[str]:
    if (node.attributes.get_int("size") or 1) % 2 == 0:
        yield "TensorRT's LRN needs an odd size."


def _recurrent(node: ir.Node) -> Iterator[str]:
    settings = node.attributes
    activations = list(settings.get_strings("activations") or ())
    forward, backward = activations[: len(activations) // 2], activations[len(activations) // 2 :]
    if settings.get_int("layout") or settings.get_int("input_forget"):
        yield "TensorRT's recurrent layers need `layout` and `input_forget` to be 0."
    if settings.get_string("direction") == "bidirectional" and forward != backward:
        yield "TensorRT needs the same activations in both directions."


def _resize(node: ir.Node) -> Iterator[str]:
    settings, scales = node.attributes, constant(input_at(node, 2))
    transformation, mode = settings.get_string("coordinate_transformation_mode"), settings.get_string("mode", "")
    if settings.get_int("antialias"):
        yield "TensorRT cannot resize with antialiasing."
    if transformation in ("tf_crop_and_resize", "half_pixel_symmetric"):
        yield f"TensorRT cannot resize with {transformation}."
    if settings.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
        yield "TensorRT cannot keep the aspect ratio as it resizes."
    count = _RESIZED_AXES.get(str(mode))
    if count and scales is not None and "axes" not in settings and (scales[:-count] != 1).any():
        yield f"TensorRT's {mode} resizing changes only the last {count} axes."


def _scatter_nd(node: ir.Node) -> Iterator[str]:
    if reduces(node):
        yield "TensorRT's ScatterND has no reduction."


def _stft(node: ir.Node) -> Iterator[str]:
    if _shape(node, 0)[2:] == [2]:
        yield "TensorRT's STFT takes only real signals."


def _tensor_scatter(node: ir.Node) -> Iterator[str]:
    if node.attributes.get_string("mode") == "circular" or len(_shape(node, 0)) not in (0, 4):
        yield "TensorRT's TensorScatter supports only linear mode, and needs a cache of 4 dimensions."


def _top_k(node: ir.Node) -> Iterator[str]:
    if (count := constant(input_at(node, 1))) is not None and count.item() > _MAX_TOP_K:
        yield f"TensorRT's TopK gives at most {_MAX_TOP_K} values."


def _window(node: ir.Node) -> Iterator[str]:
    if node.op_type.endswith("Pool") and max(node.attributes.get_ints("dilations") or [1]) > 1:
        yield "TensorRT cannot pool with dilation."
    if node.op_type != "LpNormalization" and len(_shape(node, 0)) > 2 + _MAX_SPATIAL_AXES:
        yield f"TensorRT's {node.op_type} has at most {_MAX_SPATIAL_AXES} spatial axes."


_RULES: dict[str, Callable[[ir.Node], Iterator[str]]] = {
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "MaxPool"), _window),
    **dict.fromkeys(("LpNormalization", "LpPool"), _lp_norm),
    **dict.fromkeys(RECURRENT, _recurrent),
    "Attention": _attention,
    "Dropout": _dropout,
    "EyeLike": _eye_like,
    "LRN": _lrn,
    "Resize": _resize,
    "ScatterND": _scatter_nd,
    "STFT": _stft,
    "TensorScatter": _tensor_scatter,
    "TopK": _top_k,
}
