"""Take a baked-in batch size out of a graph.

The batch is followed by working out shapes twice, at the model's own batch size and at a probe size: a dimension
that differs holds the batch, even where it is merged with another or equals another by chance. Nothing here is
trusted: validation compares the result with the original row for row.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from modelkiln.conversion.core.batch_axes import Layouts
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.operators import RECURRENT, computed_from, label, operands_of
from modelkiln.conversion.passes.free_batch import operands, row_numbers, targets
from modelkiln.conversion.passes.free_batch.tracker import BatchTracker

_MOST_RETRIES = 8


class FreeBatchPass(ir.passes.FunctionalPass):
    """Make a graph that has its batch size baked in take any. `shapes` has BATCH where the inputs had that size."""

    def __init__(self, shapes: InputShapes) -> None:
        self._shapes = shapes
        self.layouts: Layouts = {}  # Once it has run: where the outputs have the batch.
        self.obstacle: str | None = None  # Likewise: the first node that seems unable to take another batch size.

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        choices: dict[str, int] = {}
        best = latest = _free(model.clone(), self._shapes, choices)
        for _ in range(_MOST_RETRIES):
            if not latest.obstacle or not latest.doubtful_reshape:
                break
            choices[latest.doubtful_reshape] = choices.get(latest.doubtful_reshape, 0) + 1
            latest = _free(model.clone(), self._shapes, choices)
            best = latest if latest.progress > best.progress else best
        self.layouts, self.obstacle = best.layouts, best.obstacle
        return ir.passes.PassResult(best.model, modified=True)


@dataclass
class _Attempt:
    model: ir.Model
    layouts: Layouts = field(default_factory=dict)
    obstacle: str | None = None
    progress: int = 0  # How many nodes come before the obstacle.
    doubtful_reshape: str | None = None  # The last reshape before it that could put the batch elsewhere.


def _free(model: ir.Model, shapes: InputShapes, choices: Mapping[str, int]) -> _Attempt:
    """Rewrite the graph once. `choices` says, for reshapes that could put the batch in several axes, which to take."""
    tracker, freed = BatchTracker(model, shapes), _Attempt(model)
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

    batched = (value for value in model.graph.inputs if value.name in shapes.batched)
    from_the_batch = computed_from(model.graph, batched)
    for value in model.graph.outputs:
        if (axis := tracker.axis_of(value)) or value not in from_the_batch:
            freed.layouts[str(value.name)] = axis
    return freed


def _steps_through_the_batch(node: ir.Node, tracker: BatchTracker) -> bool:
    """Whether a node takes the batch for time.

    Shape inference does not notice a recurrent layer that has the batch in the wrong place.
    """
    if node.op_type not in RECURRENT or node.attributes.get_int("layout"):
        return False
    axes = (tracker.axis_of(value) for position, value in enumerate(node.inputs) if position in (0, 5, 6))
    return any(axis and axis.index != 1 for axis in axes)


def _leads_to(cause: ir.Node, node: ir.Node) -> bool:
    assert cause.graph is not None
    return not computed_from(cause.graph, cause.outputs).isdisjoint(operands_of(node))
