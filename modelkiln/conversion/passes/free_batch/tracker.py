"""Where the batch is in each tensor, and the nodes that a rewrite adds."""

import math
from typing import Any

import onnx_ir as ir

from modelkiln.conversion.core.batch_axes import BatchAxis
from modelkiln.conversion.core.graph_editor import GraphEditor, Operand
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.operators import computed_from, operands_of
from modelkiln.conversion.core.shape_walk import ShapeWalk
from modelkiln.conversion.core.tensors import BATCH

_PROBE_BATCH = 7919  # A prime that no real dimension is likely to share.
_KEEPS_ELEMENT_ORDER = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}


class BatchTracker:
    """A walk of the graph at its own batch size and at a probe size. A dimension that differs holds the batch."""

    def __init__(self, model: ir.Model, inputs: InputShapes) -> None:
        assert inputs.own_batch
        shapes, free_sizes, self.own_batch = inputs.shapes, inputs.free_sizes, inputs.own_batch
        self.own = ShapeWalk(model, inputs.at(free_sizes | {BATCH: self.own_batch}))
        self.probe = ShapeWalk(model, inputs.at(free_sizes | {BATCH: _PROBE_BATCH}))
        self.has_other_free_sizes = bool(free_sizes)
        self.editor = GraphEditor(model, "batch")
        self._from_inputs = computed_from(model.graph, model.graph.inputs)
        self._outside: dict[ir.Value, int] = {}
        self._leader = next(value for value in model.graph.inputs if BATCH in shapes[str(value.name)])
        self._leader_axis = list(shapes[str(self._leader.name)]).index(BATCH)
        self._batch_size: ir.Value | None = None

    def is_fixed(self, value: ir.Value | None) -> bool:
        """Whether it is the same whatever the inputs."""
        return value is not None and value not in self._from_inputs

    def axes_of(self, value: ir.Value | None) -> list[BatchAxis]:
        own, probed = self.own.sizes(value), self.probe.sizes(value)
        if value is None or own is None or probed is None or len(own) != len(probed):
            return []
        return [
            BatchAxis(index, size, self._outside.get(value, 1))
            for index, (size, other) in enumerate(zip(own, probed, strict=True))
            if size and other and size != other
        ]

    def axis_of(self, value: ir.Value | None) -> BatchAxis | None:
        return next(iter(self.axes_of(value)), None)

    def follow(self, node: ir.Node) -> bool:
        """Take the probe past a node. False if the node cannot take another batch size."""
        fits = self.probe.step(node)
        for value in node.outputs:
            if (axis := self.axis_of(value)) and axis.size > self.own_batch:
                self._outside[value] = self._steps_outside(node, value, axis)
        return fits and all(len(self.axes_of(value)) < 2 for value in node.outputs)

    def _steps_outside(self, node: ir.Node, result: ir.Value, axis: BatchAxis) -> int:
        data, source = next(((value, at) for value in operands_of(node) if (at := self.axis_of(value))), (None, None))
        before, after = self.own.whole_sizes(data), self.own.whole_sizes(result)
        if source is None:
            return 1
        if node.op_type in _KEEPS_ELEMENT_ORDER and before and after:
            return max(math.prod(before[: source.index]) * source.outside // math.prod(after[: axis.index]), 1)
        return source.outside * axis.size // source.size if node.op_type in ("Concat", "Tile") else source.outside

    def add_before(self, place: ir.Node, operator: str, *operands: Operand, **attributes: Any) -> ir.Value:
        value = self.editor.before(place, operator, *operands, **attributes)
        node = value.producer()
        assert node is not None
        if node.graph is self._leader.graph:
            self.own.step(node)
            self.probe.step(node)
        if not all(map(self.is_fixed, node.inputs)):
            self._from_inputs.add(value)
        return value

    def with_batch_at(self, place: ir.Node, rank: int, position: int, others: int = 1) -> ir.Value:
        """A tensor of `rank` sizes: the batch size at `position`, and `others` elsewhere."""
        if self._batch_size is None:
            first = place.graph[0] if place.graph else place
            shape = self.add_before(first, "Shape", self._leader)
            self._batch_size = self.add_before(first, "Gather", shape, [self._leader_axis])
        parts: list[Operand] = [[others] * position, self._batch_size, [others] * (rank - position - 1)]
        return self.add_before(place, "Concat", *(part for part in parts if isinstance(part, ir.Value) or part), axis=0)

    def scaled_with_the_batch(self, place: ir.Node, sizes: ir.Value, position: int) -> ir.Value:
        """A tensor like `sizes`, with the entry at `position` growing as the batch does."""
        (rank,) = self.own.whole_sizes(sizes) or (0,)
        divisors = [self.own_batch if at == position else 1 for at in range(rank)]
        for_one = self.add_before(place, "Div", sizes, divisors)
        return self.add_before(place, "Mul", for_one, self.with_batch_at(place, rank, position))
