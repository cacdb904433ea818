"""Take a baked-in batch size out of a graph.

The batch is followed by inferring shapes twice, at the model's own batch size and at a probe size: a dimension
that differs holds the batch, even where it is merged with another or equals another by chance. Nothing here is
trusted: validation compares the result with the original row for row.
"""

import onnx_ir as ir

from modelkiln.conversion.rewrite.batch import operands, reshapes
from modelkiln.conversion.rewrite.batch.tracker import BatchTracker, operands_of
from modelkiln.conversion.rewrite.operators import constant
from modelkiln.conversion.sources.interface import Shapes


def free_batch(model: ir.Model, shapes: Shapes, own_batch: int) -> None:
    """`shapes` has `BATCH` wherever the inputs held `own_batch`."""
    tracker = BatchTracker(model, shapes, own_batch)
    pending = {
        node
        for node in model.graph
        if (node.op_type in reshapes.TARGET_INPUT and constant(reshapes.target_of(node)) is not None)
        or operands.may_hold_the_batch(node, tracker)
    }
    while pending:
        # Each round frees the nodes that the batch has reached, which lets it reach the next ones.
        tracker.probe()
        reached = _foremost(model.graph, {node for node in pending if any(map(tracker.axis_of, operands_of(node)))})
        if not reached:
            break
        for node in reached:
            (reshapes.free if node.op_type in reshapes.TARGET_INPUT else operands.free)(node, tracker)
        pending.difference_update(reached)
    for node in model.graph:
        if node in pending and node.op_type == "Reshape":
            reshapes.free_unfollowed(node, tracker)


def _foremost(graph: ir.Graph, nodes: set[ir.Node]) -> list[ir.Node]:
    """Those that come after none of the others. Until a node is freed, the shapes after it mislead."""
    behind: set[ir.Node] = set()
    for node in graph:
        if node in nodes or node in behind:
            behind.update(node.successors())
    return [node for node in graph if node in nodes and node not in behind]
