"""Take a baked-in batch size out of a graph's `Reshape` constants.

The batch is followed by inferring shapes twice, at the model's own batch size and at a probe size: a dimension
that differs holds the batch, even where it is merged with another or equals another by chance. Nothing here is
trusted: validation compares the result with the original row for row.
"""

import math

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.rewrite.operators import constant
from modelkiln.conversion.rewrite.shapes import BATCH, infer_shapes
from modelkiln.conversion.sources.interface import Shapes

_PROBE_BATCH = 7919  # A prime that no real dimension is likely to share.
_OTHER_FREE_SIZE = 224
_COPY, _INFER = 0, -1  # What these sizes mean to Reshape.

_Sizes = tuple[int, ...]


def free_batch(model: ir.Model, shapes: Shapes, own_batch: int) -> None:
    """`shapes` has `BATCH` wherever the inputs held `own_batch`."""
    pending = [node for node in model.graph if node.op_type == "Reshape" and constant(node.inputs[1]) is not None]
    if not pending:
        return
    _infer_at(model, shapes, own_batch)
    own = {node: (_sizes(node.inputs[0]), _sizes(node.outputs[0])) for node in pending}
    while True:
        # Each round frees the Reshapes that the batch has reached, which lets it reach the next ones.
        _infer_at(model, shapes, _PROBE_BATCH)
        reached = _foremost(
            model.graph, {node for node in pending if _sizes(node.inputs[0]) not in (None, own[node][0])}
        )
        if not reached:
            return
        for node in reached:
            _rewrite(node, *own[node])
            pending.remove(node)


def _foremost(graph: ir.Graph, nodes: set[ir.Node]) -> list[ir.Node]:
    """Those that come after none of the others. Until a Reshape is freed, the shapes after it mislead."""
    behind: set[ir.Node] = set()
    for node in graph:
        if node in nodes or node in behind:
            behind.update(node.successors())
    return [node for node in graph if node in nodes and node not in behind]


def _infer_at(model: ir.Model, shapes: Shapes, batch: int) -> None:
    def size_of(dimension: int | str) -> int:
        return dimension if isinstance(dimension, int) else batch if dimension == BATCH else _OTHER_FREE_SIZE

    infer_shapes(model, {name: [size_of(dimension) for dimension in shape] for name, shape in shapes.items()})


def _sizes(value: ir.Value | None) -> _Sizes | None:
    return value.shape.numpy() if value is not None and value.shape is not None and value.shape.is_static() else None


def _rewrite(reshape: ir.Node, before: _Sizes | None, after: _Sizes | None) -> None:
    probed, target = _sizes(reshape.inputs[0]), constant(reshape.inputs[1])
    if not (before and after and probed) or target is None or len(probed) != len(before):
        return
    axis = next(axis for axis, size in enumerate(probed) if size != before[axis])
    new_axis = _axis_holding(math.prod(before[:axis]), before[axis], after)
    if new_axis is None or target[new_axis] == _INFER:
        return
    if new_axis == axis and after[axis] == before[axis] and not reshape.attributes.get_int("allowzero", 0):
        sizes = [_COPY if position == axis else size for position, size in enumerate(target)]
    else:
        sizes = [_INFER if position == new_axis else size for position, size in enumerate(after)]
    name = f"{reshape.outputs[0].name}/any_batch"
    freed = ir.val(name, ir.DataType.INT64, [len(sizes)], const_value=ir.tensor(np.array(sizes, np.int64), name=name))
    assert reshape.graph is not None
    reshape.graph.register_initializer(freed)
    reshape.replace_input_with(1, freed)


def _axis_holding(outer: int, extent: int, shape: _Sizes) -> int | None:
    """The first axis of `shape` that spans a dimension of size `extent`, which has `outer` elements outside it."""
    spanning = [
        axis
        for axis in range(len(shape))
        if outer % math.prod(shape[:axis]) == 0 and math.prod(shape[: axis + 1]) % (outer * extent) == 0
    ]
    exact = [axis for axis in spanning if math.prod(shape[:axis]) == outer]
    if exact or spanning:
        return (exact or spanning)[0]
    # The dimension is split, as in [batch * time] to [batch, time], where the batch comes first.
    return next((axis for axis in range(len(shape)) if math.prod(shape[:axis]) == outer), None)
