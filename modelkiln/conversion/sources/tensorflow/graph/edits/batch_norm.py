"""Make batch normalisation use its moving statistics in the graph that is exported."""

from collections.abc import Collection, Mapping

import numpy as np
import tensorflow as tf

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    control_inputs,
    data_inputs,
    edited,
    make_constant,
    make_node,
    node_name,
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


def drop_averaging(graph: Graph) -> None:
    """Take the moving averages away from each fused operator that normalises with the batch's own statistics.

    They do not affect its result, but tf2onnx would normalise with them.
    """
    _drop_averaging_in(graph.scope())
    for name in graph.reached(graph):
        if any(map(_averages, graph.functions[name].node_def)):
            with graph.editing_function(name) as scope:
                _drop_averaging_in(scope)


def _averages(node: Node) -> bool:
    return bool(node.op in BATCH_NORMS and node.attr["is_training"].b and node.attr["exponential_avg_factor"].f != 1)


def _drop_averaging_in(scope: Scope) -> None:
    for node in list(filter(_averages, scope.nodes.values())):
        # The control dependency puts it in the same TensorFlow 1 branch or loop as the operator.
        tie = [] if scope.in_function else [f"^{node_name(node.input[0])}"]
        empty = make_constant(f"{node.name}/no_average", np.zeros(0, np.float32), tie)
        plain = edited(node, [*node.input[:3], empty.name, empty.name, *control_inputs(node)])
        plain.attr["exponential_avg_factor"].f = 1
        scope.nodes |= {empty.name: empty, plain.name: plain}
