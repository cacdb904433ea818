"""Remove noise that is multiplied by 0 from the graph that is exported."""

from collections.abc import Collection

import numpy as np
import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.edits.branches import evaluate
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    data_inputs,
    make_constant,
    make_node,
    node_name,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import ADDS, PASS_THROUGH

_NOISE = {"RandomStandardNormal", "RandomUniform", "TruncatedNormal"}
_STEPS = {"Cast", "Mul", "Reshape", "Sub", *ADDS, *PASS_THROUGH}


def drop_silent_noise(graph: Graph, outputs: Collection[str]) -> list[str]:
    """Put zeros in place of noise that reaches the outputs only through products with 0. Returns its nodes."""
    live = graph.pruned(outputs)
    consumers, ends = live.consumers(), set(map(node_name, outputs))

    def is_zero(node: Node) -> bool:
        factors = (evaluate(live, name) for name in data_inputs(node) if node.op == "Mul")
        return any(factor is not None and not factor.any() for factor in factors)

    def audible_users(name: str) -> list[str]:
        is_followed = live.nodes[name].op in _NOISE | _STEPS
        return [user.name for user in consumers[name] if is_followed and not is_zero(user)]

    silent, top_level = [], live.top_level()
    for node in (node for node in live if node.op in _NOISE and node.name in top_level):
        heard = reach([node.name], audible_users)
        if ends.isdisjoint(heard) and all(live.nodes[name].op in _STEPS for name in heard - {node.name}):
            dtype, shape = node.attr["dtype"].type, node.input[0]
            zero = np.zeros((), tf.as_dtype(dtype).as_numpy_dtype)
            graph.put(value := make_constant(f"{node.name}/zero", zero))
            graph.put(make_node(node.name, "Fill", [shape, value.name], T=dtype, index_type=node.attr["T"].type))
            silent.append(node.name)
    return silent
