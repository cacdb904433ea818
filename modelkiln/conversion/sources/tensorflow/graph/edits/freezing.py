"""Turn variables into constants, through branches, loops and functions."""

from collections.abc import Collection, Mapping

import numpy as np
import tensorflow as tf

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.edits.retyping import Retyping, Slot, Typed
from modelkiln.conversion.sources.tensorflow.graph.edits.trimming import trim_control_flow
from modelkiln.conversion.sources.tensorflow.graph.reading.graph_def import mend_references
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import random_layers, stateful_model
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    control_inputs,
    edited,
    make_constant,
    make_node,
    node_name,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import GENERATORS, SWITCHES

LARGEST_MESSAGE = 2**31


def inference_part(graph: Graph, outputs: Collection[str]) -> Graph:
    """A copy with only what computes the outputs' values."""
    graph = graph.copy()
    drop_side_effects(graph)
    graph = graph.pruned(outputs)
    trim_control_flow(graph, outputs)
    return graph.pruned(outputs)


def too_large() -> ModelkilnError:
    message = (
        "TensorFlow cannot freeze a single weight larger than 2 GB, or more than 2 GB of weights in total outside "
        "plain layers and tables."
    )
    return ModelkilnError(
        "limit_exceeded", message, "Split the weight, or convert the model in parts with `inputs` and `outputs`."
    )


def freeze(graph: Graph, values: Mapping[str, Array]) -> None:
    """Replace each variable with its array in `values`."""
    if any(value.nbytes >= LARGEST_MESSAGE for value in values.values()):
        raise too_large()
    handles: dict[Slot, Typed] = {
        (name, 0): value for name, value in values.items() if graph.nodes[name].op == "VarHandleOp"
    }
    for name, value in values.items():
        graph.put(make_constant(name, value))
    mend_references(graph)
    Retyping(graph, use_value).follow(graph.scope(), handles)


def use_value(scope: Scope, node: Node, value: Typed) -> list[int]:
    """Makes a node that took a variable's handle take its value."""
    dtype = tf.as_dtype(value.dtype).as_datatype_enum
    if node.op == "ReadVariableOp":
        replacement = make_node(node.name, "Identity", node.input, T=dtype)
    elif node.op == "VariableShape":
        replacement = make_node(node.name, "Shape", node.input, T=dtype, out_type=node.attr["out_type"].type)
    elif node.op == "ResourceGatherNd":
        replacement = make_node(node.name, "GatherNd", node.input, Tparams=dtype, Tindices=node.attr["Tindices"].type)
    elif node.op == "ResourceGather":
        replacement = _gather(scope, node, dtype)
    elif node.op in GENERATORS:
        raise random_layers([node.name], [{"inference_mode": True}])
    else:
        raise stateful_model([f"what {node.op} at {node.name} writes"])
    scope.nodes[node.name] = replacement
    return []


def _gather(scope: Scope, node: Node, dtype: int) -> Node:
    batch_dims = node.attr["batch_dims"].i
    # The control dependency puts it in the same TensorFlow 1 branch or loop as the indices.
    tie = [] if scope.in_function else [f"^{node_name(node.input[1])}"]
    axis = scope.nodes[f"{node.name}/axis"] = make_constant(f"{node.name}/axis", np.array(batch_dims, np.int32), tie)
    types = {"Tparams": dtype, "Tindices": node.attr["Tindices"].type, "Taxis": axis.attr["dtype"].type}
    gather = make_node(node.name, "GatherV2", [*node.input[:2], axis.name, *control_inputs(node)], **types)
    gather.attr["batch_dims"].i = batch_dims
    return gather


def drop_side_effects(graph: Graph) -> None:
    """Remove control dependencies, such as assertions, except those that put a node in a branch or a loop."""
    top_level = graph.top_level()

    def is_a_pivot(reference: str) -> bool:
        source = graph.producer(graph.origin(node_name(reference)))
        inside = node_name(reference) not in top_level
        return inside and (source.op in (*SWITCHES, "Enter") or graph.is_loop_merge(source) or source.op == "Const")

    for node in graph:
        kept = [reference for reference in node.input if not reference.startswith("^") or is_a_pivot(reference)]
        if len(kept) < len(node.input):
            graph.put(edited(node, kept))
