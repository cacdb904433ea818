"""Put adaptive pooling where `export_script.py` has left its markers.

Each axis is pooled on its own: its windows are gathered along a new axis, which is then reduced.
"""

from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor, Operand
from modelkiln.conversion.passes.node_rewrite import NodeRewritePass
from modelkiln.conversion.sources.paddle.export_script import MARKER_ALPHA, Pooling


class AdaptivePoolingPass(NodeRewritePass):
    """Replace each marker, which is a Reshape of an Elu."""

    operators = ("Reshape",)
    enters_subgraphs = True

    def __init__(self, opset: int) -> None:
        super().__init__()
        self._opset = opset

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        tagged, sizes = node.inputs
        tag = tagged.producer() if tagged else None
        code = MARKER_ALPHA - tag.attributes.get_float("alpha", 1.0) if tag and tag.op_type == "Elu" else -1
        if code < 0 or not (tag and sizes and (x := tag.inputs[0]) and node.graph):
            return False
        editor.hand_over(node.outputs[0], _Pool(editor, node, self._opset, Pooling(int(code)), x, sizes).result())
        node.graph.remove([node, tag], safe=True)
        return True


def _number(value: int) -> Any:
    return np.array(value, np.int64)


class _Pool:
    """The nodes of one pooling."""

    def __init__(
        self, editor: GraphEditor, place: ir.Node, opset: int, kind: Pooling, x: ir.Value, sizes: ir.Value
    ) -> None:
        self._op, self._opset, self._kind, self._x = partial(editor.before, place), opset, kind, x
        rank, end = 3 if Pooling.VOLUME in kind else 2, -1 if Pooling.CHANNELS_LAST in kind else 0
        self._axes, self._shape = range(end - rank, end), self._op("Shape", x)
        self._own = {axis: self._op("Gather", self._shape, _number(axis)) for axis in self._axes}
        self._new = {axis: self._op("Gather", sizes, _number(position)) for position, axis in enumerate(self._axes)}

    def result(self) -> ir.Value:
        if Pooling.INDICES in self._kind:
            return self._places_of_maxima()
        return reduce(self._maximum if Pooling.MAX in self._kind else self._average, self._axes, self._x)

    def _maximum(self, x: ir.Value, axis: int) -> ir.Value:
        return self._reduced("ReduceMax", self._op("Gather", x, self._windows(axis)[0], axis=axis), axis)

    def _average(self, x: ir.Value, axis: int) -> ir.Value:
        op, (places, is_inside) = self._op, self._windows(axis)
        is_inside = op("Reshape", is_inside, [0, 0, *[1] * (-1 - axis)])
        zero, one = (np.array(number, np.float64 if Pooling.DOUBLE in self._kind else np.float32) for number in (0, 1))
        total = self._reduced("ReduceSum", op("Where", is_inside, op("Gather", x, places, axis=axis), zero), axis)
        return op("Div", total, self._reduced("ReduceSum", op("Where", is_inside, one, zero), 1))

    def _places_of_maxima(self) -> ir.Value:
        """Flat indices. Taking the last axis first gives the first of equal values, as Paddle does."""
        op, values = self._op, self._x
        numbers = self._count_to(reduce(partial(op, "Mul"), self._own.values()))
        indices = op("Expand", op("Reshape", numbers, op("Gather", self._shape, list(self._axes))), self._shape)
        for axis in reversed(self._axes):
            places = self._windows(axis)[0]
            windows = op("Gather", values, places, axis=axis)
            best = op("ArgMax", windows, axis=axis, keepdims=1)
            chosen = op("GatherElements", op("Gather", indices, places, axis=axis), best, axis=axis)
            values, indices = self._reduced("ReduceMax", windows, axis), op("Gather", chosen, _number(0), axis=axis)
        return indices

    def _windows(self, axis: int) -> tuple[ir.Value, ir.Value]:
        """A row of places for each window, filled up with its first; and which of them are not filling."""
        op, own, size = self._op, self._own[axis], self._new[axis]
        scaled = op("Mul", op("Reshape", self._count_to(size), [-1, 1]), own)
        rounding_up = op("Add", own, op("Sub", size, _number(1)))
        starts, ends = op("Div", scaled, size), op("Div", op("Add", scaled, rounding_up), size)
        longest = op("Div", op("Add", rounding_up, op("Sub", size, _number(1))), size)
        places = op("Add", starts, self._count_to(longest))
        is_inside = op("Less", places, ends)
        return op("Where", is_inside, places, starts), is_inside

    def _count_to(self, end: Operand) -> ir.Value:
        return self._op("Range", _number(0), end, _number(1))

    def _reduced(self, operator: str, x: ir.Value, axis: int) -> ir.Value:
        if self._opset >= (13 if operator == "ReduceSum" else 18):
            return self._op(operator, x, [axis], keepdims=0)
        return self._op(operator, x, axes=[axis], keepdims=0)
