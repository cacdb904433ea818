"""Make batch normalisation use its moving statistics in the graph that is exported."""

from collections.abc import Collection, Mapping

import numpy as np
import tensorflow as tf

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    data_inputs,
    edited,
    make_constant,
    make_node,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import BATCH_NORMS
from modelkiln.conversion.sources.tensorflow.graph.structure.training_nodes import BatchStatistic
from modelkiln.conversion.sources.tensorflow.graph.structure.variable_access import add_read


def use_moving_statistics(graph: Graph, statistics: Collection[BatchStatistic], values: Mapping[str, Array]) -> None:
    """Replace each statistic with its moving average. `values` has the averages, by variable."""
    for statistic in statistics:
        node, reads = graph.nodes[statistic.node], [add_read(graph, variable) for variable in statistic.variables]
        if node.op in BATCH_NORMS:
            replacement = edited(node, [*data_inputs(node)[:3], *reads])
            replacement.attr["is_training"].b = False
        else:
            replacement = _reshaped_like(graph, statistic, reads[0], values[statistic.variables[0]])
        graph.put(replacement)


def _reshaped_like(graph: Graph, statistic: BatchStatistic, average: str, value: Array) -> Node:
    """A node that gives the average in the statistic's shape, as a constant that the exporter can fold."""
    axes, shape = statistic.kept_axes, list(value.shape)
    if axes and value.ndim == 1:
        shape = [1 if axis in axes else value.size for axis in range(len(axes) + 1)]
    target = make_constant(f"{statistic.node}/inference_shape", np.array(shape, np.int32))
    graph.put(target)
    types = {"T": tf.as_dtype(value.dtype).as_datatype_enum, "Tshape": target.attr["dtype"].type}
    return make_node(statistic.node, "Reshape", [average, target.name], **types)
