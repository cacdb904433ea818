"""Where the batch is in each tensor, and the nodes that a rewrite adds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.rewrite.shapes import BATCH, infer_shapes
from modelkiln.conversion.sources.interface import Shapes

_PROBE_BATCH = 7919  # A prime that no real dimension is likely to share.
_OTHER_FREE_SIZE = 224

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class BatchAxis:
    index: int
    size: int  # At the model's own batch size. It is a multiple of that where the batch is merged with another axis.


class BatchTracker:
    def __init__(self, model: ir.Model, shapes: Shapes, own_batch: int) -> None:
        self._model, self._shapes, self.own_batch = model, shapes, own_batch
        self._added = 0
        self._infer_at(own_batch)
        graph = model.graph
        values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
        self._own = {value: _sizes(value) for value in values}
        self._from_inputs = set(graph.inputs)
        for node in graph:
            if not self._from_inputs.isdisjoint(operands_of(node)):
                self._from_inputs.update(node.outputs)
        # For an axis of each merged size: how many of its steps lie outside the batch. [time * batch] has `time`.
        self.outside_batch: dict[int, int] = {}

    def probe(self) -> None:
        self._infer_at(_PROBE_BATCH)

    def _infer_at(self, batch: int) -> None:
        def size_of(dimension: int | str) -> int:
            return dimension if isinstance(dimension, int) else batch if dimension == BATCH else _OTHER_FREE_SIZE

        infer_shapes(self._model, {name: list(map(size_of, shape)) for name, shape in self._shapes.items()})

    def own_sizes(self, value: ir.Value | None) -> Sizes | None:
        return self._own.get(value) if value is not None else None

    def is_fixed(self, value: ir.Value | None) -> bool:
        """Whether it is the same whatever the inputs."""
        return value is not None and value not in self._from_inputs

    def axis_of(self, value: ir.Value | None) -> BatchAxis | None:
        own, probed = self.own_sizes(value), _sizes(value)
        if own is None or probed is None or len(own) != len(probed):
            return None
        return next((BatchAxis(index, size) for index, size in enumerate(own) if size != probed[index]), None)

    def add_before(self, node: ir.Node, operator: str, *operands: ir.Value | list[int], **attributes: Any) -> ir.Value:
        inputs = [operand if isinstance(operand, ir.Value) else self.integers(operand) for operand in operands]
        added = ir.node(operator, inputs, attributes, name=self._new_name())
        added.outputs[0].name = self._new_name()
        assert node.graph is not None
        node.graph.insert_before(node, added)
        return added.outputs[0]

    def integers(self, sizes: list[int]) -> ir.Value:
        name = self._new_name()
        value = ir.val(
            name, ir.DataType.INT64, [len(sizes)], const_value=ir.tensor(np.array(sizes, np.int64), name=name)
        )
        self._model.graph.register_initializer(value)
        return value

    def with_batch_at(self, node: ir.Node, sizes: list[int], position: int, like: ir.Value, axis: int) -> ir.Value:
        """`sizes` as a tensor, but with the size of `like` along `axis` at `position`."""
        batch = self.add_before(node, "Gather", self.add_before(node, "Shape", like), [axis])
        parts: list[ir.Value | list[int]] = [sizes[:position], batch, sizes[position + 1 :]]
        return self.add_before(node, "Concat", *(part for part in parts if isinstance(part, ir.Value) or part), axis=0)

    def _new_name(self) -> str:
        self._added += 1
        return f"modelkiln.batch/{self._added}"


def _sizes(value: ir.Value | None) -> Sizes | None:
    return value.shape.numpy() if value is not None and value.shape is not None and value.shape.is_static() else None


def operands_of(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its bodies use."""
    bodies = [attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]
    nodes = [node, *(inner for body in bodies for inner in body.all_nodes())]
    return [value for each in nodes for value in each.inputs if value is not None]
