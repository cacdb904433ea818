"""Find the results of a `While` that nobody meant to fetch. TensorFlow puts an identity on every one of them."""

import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.analysis.author_names import named_by_author
from modelkiln.conversion.sources.tensorflow.graph.analysis.training import TrainingGraph
from modelkiln.conversion.sources.tensorflow.graph.structure.loops import arguments_behind, variables_behind
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name, port
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import WHILES


def is_a_loop_leftover(training: TrainingGraph, end: Node) -> bool:
    """Whether an unused node is a loop's counter, list or constant, or stands beside a result that is used."""
    graph = training.graph
    if end.op != "Identity" or named_by_author(end) or (loop := graph.producer(end.input[0])).op not in WHILES:
        return False
    position, operands = port(end.input[0]), data_inputs(loop)
    body = graph.functions[loop.attr["body"].func.name]
    result = body.ret[body.signature.output_arg[position].name]
    steps = {node.name: node for node in body.node_def}
    while (step := steps.get(node_name(result))) is not None and step.op == "Identity":
        result = step.input[0]
    is_unchanged = step is None and arguments_behind(body, [position]) == {position}
    has_data = any(node_name(operands[at]) in training.from_data for at in variables_behind(graph, loop, [position]))
    is_another_used = any(
        user.op != "Identity" or named_by_author(user) or training.users(user.name)
        for user in training.users(loop.name)
    )
    return is_another_used or is_unchanged or not has_data or graph.dtype(end.name) in (tf.variant, tf.resource)
