"""Put the uploaded graph in inference mode for the original, by other means than the export's edits.

The export removes dropout together with its scaling, and works out the shape of each statistic. Here the graph's own
nodes go on doing both, so a mistake in either shows in the check.
"""

import numpy as np
import tensorflow as tf

from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    data_inputs,
    edited,
    make_constant,
    make_node,
    node_name,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import BATCH_NORMS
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
    for dropout, keep_probability in settings.dropouts.items():
        _take_expected_value(graph, dropout, keep_probability)
    drop_updates(graph, settings.moving_averages)
    for statistic in settings.batch_norms:
        _take_moving_average(graph, statistic)


def _take_expected_value(graph: Graph, dropout: Dropout, keep_probability: float | None) -> None:
    """Replace the random mask with its mean. Where that is unknown, the dropout is taken to pass its input on."""
    dtype = graph.nodes[dropout.node].attr["T"].type
    if keep_probability is None:
        graph.put(make_node(dropout.node, "Identity", [dropout.source], T=dtype))
        return
    # The control dependency puts the constant in the same branch or loop as the dropout.
    value = np.array(keep_probability, tf.as_dtype(dtype).as_numpy_dtype)
    graph.put(mean := make_constant(f"{dropout.node}/mean_of_mask", value, [f"^{node_name(dropout.scaled)}"]))
    graph.put(make_node(dropout.node, "Mul", [dropout.scaled, mean.name], T=dtype))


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
