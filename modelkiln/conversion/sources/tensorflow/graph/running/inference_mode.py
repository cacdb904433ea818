"""Put the uploaded graph in inference mode for the original, by other means than the export's edits.

The export bypasses dropout together with its scaling, and works out the shape of each statistic. Here the graph's own
nodes go on doing both, so a mistake in either shows in the check.
"""

import tensorflow as tf

from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    data_inputs,
    edited,
    make_constant,
    make_node,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import BATCH_NORMS, GATES
from modelkiln.conversion.sources.tensorflow.graph.structure.training_nodes import (
    BatchStatistic,
    Dropout,
    InferenceSettings,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.variable_access import add_read, drop_updates


def to_inference_mode(graph: Graph, settings: InferenceSettings) -> None:
    """Change the graph in place. Raises `RunError` if a node to change is inside a function."""
    places = {entry.node for entry in settings.dropouts} | {entry.node for entry in settings.batch_norms}
    if not places <= graph.nodes.keys():
        raise RunError("its dropout or batch normalisation is inside a branch")
    for mask in {dropout.mask for dropout in settings.dropouts}:
        _keep_everything(graph, mask)
    for dropout in settings.dropouts:
        _weigh_by_share_kept(graph, dropout)
    drop_updates(graph, settings.moving_averages)
    for statistic in settings.batch_norms:
        _take_moving_average(graph, statistic)


def _moved_aside(graph: Graph, name: str, label: str) -> str:
    """Give a node another name, so that one which builds on it can take its place."""
    moved = edited(graph.nodes[name])
    moved.name = f"{name}/{label}"
    graph.put(moved)
    return str(moved.name)


def _keep_everything(graph: Graph, mask: str) -> None:
    graph.put(make_node(mask, "OnesLike", [_moved_aside(graph, mask, "at_random")], T=graph.dtype(mask) or 0))


def _weigh_by_share_kept(graph: Graph, dropout: Dropout) -> None:
    """Make a dropout whose mask keeps everything give its mean: its result, times the chance of being kept."""
    dtype, amount_type = graph.dtype(dropout.node) or 0, graph.dtype(dropout.amount) or 0
    all_kept, share = _moved_aside(graph, dropout.node, "all_kept"), dropout.amount
    if (fixed := graph.constant(graph.origin(share, GATES))) is not None:
        # The mask may be made outside the branch or loop that it is used in.
        graph.put(make_constant(share := f"{all_kept}/amount", fixed, [f"^{all_kept}"]))
    if not dropout.amount_when_off:
        graph.put(one := make_node(f"{all_kept}/one", "OnesLike", [share], T=amount_type))
        graph.put(rest := make_node(f"{all_kept}/rest", "Sub", [one.name, share], T=amount_type))
        share = rest.name
    graph.put(cast := make_node(f"{all_kept}/share", "Cast", [share], SrcT=amount_type, DstT=dtype))
    graph.put(make_node(dropout.node, "Mul", [all_kept, cast.name], T=dtype))


def _take_moving_average(graph: Graph, statistic: BatchStatistic) -> None:
    own, reads = edited(graph.nodes[statistic.node]), [add_read(graph, name) for name in statistic.variables]
    if own.op in BATCH_NORMS:
        own.input[:] = [*data_inputs(own)[:3], *reads]
        own.attr["is_training"].b = False
        graph.put(own)
        return
    dtype, int32 = graph.dtype(statistic.node) or 0, tf.int32.as_datatype_enum
    own.name = f"{statistic.node}/of_the_batch"
    shape = make_node(f"{own.name}/shape", "Shape", [own.name], T=dtype, out_type=int32)
    for node in (own, shape, make_node(statistic.node, "Reshape", [reads[0], shape.name], T=dtype, Tshape=int32)):
        graph.put(node)
