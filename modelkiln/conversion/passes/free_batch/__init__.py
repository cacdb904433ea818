"""Take a baked-in batch size out of a graph.

The batch is followed by working out shapes twice, at the model's own batch size and at a probe size: a dimension
that differs holds the batch, even where it is merged with another or equals another by chance. Nothing here is
trusted: validation compares the result with the original row for row.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from modelkiln.conversion.core.operators import RECURRENT, computed_from, label, operands_of
from modelkiln.conversion.passes.free_batch import operands, row_numbers, targets
from modelkiln.conversion.passes.free_batch.tracker import BatchAxis, BatchTracker
from modelkiln.conversion.passes.shape_inference import BATCH
from modelkiln.conversion.sources.interface import Shapes

_MOST_SECOND_THOUGHTS = 8

# Where each output has the batch. None is an output that is the same for every example.
Layouts = dict[str, BatchAxis | None]


@dataclass
class Freed:
    model: ir.Model
    layouts: Layouts = field(default_factory=dict)
    obstacle: str | None = None  # The first node that seems unable to take another batch size.
    progress: int = 0  # How many nodes come before it.
    doubtful_reshape: str | None = None  # The last reshape before it that could put the batch elsewhere.


def free_batch(model: ir.Model, shapes: Shapes, own_batch: int, free_sizes: Mapping[str, int]) -> Freed:
    """`shapes` has `BATCH` wherever the inputs held `own_batch`; `free_sizes` has a size for each other symbol."""
    choices: dict[str, int] = {}
    best = latest = _free(model.clone(), shapes, own_batch, free_sizes, choices)
    for _ in range(_MOST_SECOND_THOUGHTS):
        if not latest.obstacle or not latest.doubtful_reshape:
            break
        choices[latest.doubtful_reshape] = choices.get(latest.doubtful_reshape, 0) + 1
        latest = _free(model.clone(), shapes, own_batch, free_sizes, choices)
        best = latest if latest.progress > best.progress else best
    return best


def _free(
    model: ir.Model, shapes: Shapes, own_batch: int, free_sizes: Mapping[str, int], choices: Mapping[str, int]
) -> Freed:
    tracker, freed = BatchTracker(model, shapes, own_batch, free_sizes), Freed(model)
    doubtful: list[ir.Node] = []

    def choose(reshape: ir.Node, axes: list[int]) -> int:
        choice = min(choices.get(str(reshape.outputs[0].name), 0), len(axes) - 1)
        doubtful.extend([reshape] if choice + 1 < len(axes) else [])
        return axes[choice]

    for node in list(model.graph):
        tracker.own.step(node)
        if node.op_type in targets.POSITION:
            targets.free(node, tracker, choose)
        elif node.op_type in row_numbers.OPERATORS:
            row_numbers.free(node, tracker)
        elif node.op_type in operands.OPERATORS:
            operands.free(node, tracker)
        fits = tracker.follow(node) and not _steps_through_the_batch(node, tracker)
        freed.progress += not freed.obstacle
        if not fits and not freed.obstacle:
            freed.obstacle = f"{node.op_type} at {label(node)}"
            causes = (cause for cause in reversed(doubtful) if _leads_to(cause, node))
            freed.doubtful_reshape = next((str(cause.outputs[0].name) for cause in causes), None)
    freed.progress += not freed.obstacle

    batched = (value for value in model.graph.inputs if BATCH in shapes[str(value.name)])
    from_the_batch = computed_from(model.graph, batched)
    for value in model.graph.outputs:
        if (axis := tracker.axis_of(value)) or value not in from_the_batch:
            freed.layouts[str(value.name)] = axis
    return freed


def _steps_through_the_batch(node: ir.Node, tracker: BatchTracker) -> bool:
    """Shape inference does not notice a recurrent layer that has the batch in the wrong place."""
    if node.op_type not in RECURRENT or node.attributes.get_int("layout"):
        return False
    axes = (tracker.axis_of(value) for position, value in enumerate(node.inputs) if position in (0, 5, 6))
    return any(axis and axis.index != 1 for axis in axes)


def _leads_to(cause: ir.Node, node: ir.Node) -> bool:
    assert cause.graph is not None
    return not computed_from(cause.graph, cause.outputs).isdisjoint(operands_of(node))
