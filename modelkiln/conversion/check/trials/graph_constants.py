"""The constants of an ONNX graph near which it behaves differently: thresholds, markers, strides and windows."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.data_flow import DataFlow
from modelkiln.conversion.core.operators import constant, input_at
from modelkiln.conversion.core.size_branch import SizeBranch
from modelkiln.conversion.core.state import State

_THRESHOLDS = {"Clip", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min"}
_BOUNDS = {"Clip": ("min", "max"), "Shrink": ("lambd",), "ThresholdedRelu": ("alpha",)}  # As attributes.
_SELECTIONS = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
_WINDOWS = {"AveragePool", "Conv", "ConvInteger", "ConvTranspose", "LpPool", "MaxPool", "QLinearConv"}
_SIZE_OPERANDS = {"Slice": (1, 2, 4), "Pad": (1,), "TopK": (1,), "Trilu": (1,), "Reshape": (1,), "Split": (1,)}
_SIZE_ARITHMETIC = {"Add", "Div", "Equal", "Mod", "Sub", *_THRESHOLDS}
_LARGEST_READ = 8  # Elements. A larger constant is a weight.
_LONGEST_LIST = 1024


@dataclass(frozen=True)
class GraphConstants:
    """What a graph holds its values and its sizes against. Those that matter most come first."""

    compared: tuple[float, ...] = ()  # NaN and infinity are among them if it tests for those.
    divisors: tuple[int, ...] = ()  # Of integers.
    size_limits: tuple[int, ...] = ()  # Sizes are compared with them, shifted or divided by them.
    resized_from: tuple[int, ...] = ()  # From these sizes, a resize samples exactly on or between pixels.
    windows: tuple[int, ...] = ()  # Kernels, strides, slices and pads.
    branches: tuple[SizeBranch, ...] = ()
    selects: bool = False  # Whether the size of some result depends on values.


def graph_constants(model: ir.Model) -> GraphConstants:
    flow, nodes = DataFlow(model), list(model.graph.all_nodes())
    data = flow.downstream(model.graph.inputs)
    sizes = flow.downstream(node.outputs[0] for node in nodes if node.op_type in ("Shape", "Size")) - data
    on_data = [node for node in nodes if not data.isdisjoint(node.inputs)]
    on_sizes = [node for node in nodes if node.op_type in _SIZE_ARITHMETIC and not sizes.isdisjoint(node.inputs)]
    dividing = [node for node in on_data if node.op_type in ("Div", "Mod")]
    compared = (value for node in sorted(on_data, key=_is_no_marker) for value in compared_with(node))
    limits = (value for node in on_sizes if data.isdisjoint(node.inputs) for value in _contents(node, 0, 1, 2))
    resized = (value for node in nodes if node.op_type == "Resize" for value in _resized_from(node))
    return GraphConstants(
        compared=tuple(dict.fromkeys(compared)),
        divisors=_sizes(value for node in dividing for value in _contents(node, 1)),
        size_limits=_sizes(limits),
        resized_from=_sizes(resized),
        windows=_sizes(value for node in on_data for value in _windows(node)),
        selects=any(node.op_type in _SELECTIONS for node in on_data),
    )


def state_constants(model: ir.Model, state: Sequence[State], fed: Collection[str]) -> dict[str, GraphConstants]:
    """What each state input may count up to. Real numbers that the inputs in `fed` have reached are no counts."""
    if not state:
        return {}
    flow, inputs = DataFlow(model), model.graph.inputs
    data = flow.downstream(value for value in inputs if value.name in fed)
    whole = graph_constants(model) if any(piece.grows for piece in state) else GraphConstants()

    def constants_of(piece: State) -> GraphConstants:
        own = flow.downstream(value for value in inputs if value.name == piece.input)
        counts = {value for value in own if value not in data or (value.dtype and value.dtype.is_integer())}
        nodes = [node for node in model.graph.all_nodes() if not counts.isdisjoint(node.inputs)]
        dividing = [node for node in nodes if node.op_type in ("Div", "Mod")]
        return GraphConstants(
            compared=tuple(value for node in nodes for value in compared_with(node) if math.isfinite(value)),
            divisors=_sizes(value for node in dividing for value in _contents(node, 1)),
            size_limits=(*whole.size_limits, *whole.windows) if piece.grows else (),
        )

    return {piece.input: constants_of(piece) for piece in state}


def compared_with(node: ir.Node) -> list[float]:
    """The constants that a node compares a tensor with, or clamps it to."""
    if node.op_type in ("IsNaN", "IsInf"):
        return [math.nan] if node.op_type == "IsNaN" else [math.inf, -math.inf]
    if node.op_type == "Equal" and node.inputs[0] is node.inputs[1]:
        return [math.nan]
    if bounds := [
        node.attributes[name].as_float() for name in _BOUNDS.get(node.op_type, ()) if name in node.attributes
    ]:
        return [*bounds, -bounds[0]] if node.op_type == "Shrink" else bounds
    if node.op_type not in ("Equal", *_THRESHOLDS):
        return []
    # Of a longer list, such as the boundaries of buckets, a few stand for all.
    ordered = sorted(set(_contents(node, 0, 1, 2, most=_LONGEST_LIST)))
    return ordered if len(ordered) <= _LARGEST_READ else [ordered[0], ordered[len(ordered) // 2], ordered[-1]]


def _is_no_marker(node: ir.Node) -> bool:
    return node.op_type in _THRESHOLDS


def _contents(node: ir.Node, *positions: int, most: int = _LARGEST_READ) -> list[float]:
    """The elements of the small constants among these operands. Exporters often cast or stack them first."""
    contents = []
    for value in filter(None, (input_at(node, position) for position in positions)):
        maker, array = value.producer(), constant(value)
        if array is not None and array.size <= most and array.dtype.kind in "fiu":
            contents += np.ravel(array).tolist()
        elif maker and maker.op_type in ("Cast", "CastLike", "Unsqueeze", "Concat"):
            contents += _contents(maker, *range(len(maker.inputs) if maker.op_type == "Concat" else 1), most=most)
    return contents


def _resized_from(node: ir.Node) -> Iterator[float]:
    for size in _contents(node, 3):
        yield from (size * ratio for ratio in (2, 1, 0.5, 1.5))
        # Floating point holds no thirds, fifths or sevenths, so such a point is rounded one way or the other.
        yield from (size * even / odd for even in (10, 14, 2, 4, 22) for odd in (3, 5, 7) if even % odd)
    yield from (round(1 / scale) for scale in _contents(node, 2) if 0 < scale < 1)


def _windows(node: ir.Node) -> Iterator[float]:
    yield from _contents(node, *_SIZE_OPERANDS.get(node.op_type, ()))
    if node.op_type in _WINDOWS:
        weights = input_at(node, 1)
        kernel = node.attributes.get_ints("kernel_shape") or (weights.shape[2:] if weights and weights.shape else ())
        dilations = node.attributes.get_ints("dilations") or [1] * len(kernel)
        yield from node.attributes.get_ints("strides") or ()
        yield from ((size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=False) if isinstance(size, int))
    yield node.attributes.get_int("blocksize", 0)


def _sizes(values: Iterable[float]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(int(abs(value)) for value in values if 1 < abs(value) < math.inf and value % 1 == 0))
