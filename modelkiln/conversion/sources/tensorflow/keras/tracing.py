"""Trace a Keras model into a frozen graph."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.recognise.found import natural_order
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.edits.batch_norm import drop_averaging
from modelkiln.conversion.sources.tensorflow.graph.edits.freezing import freeze, inference_part
from modelkiln.conversion.sources.tensorflow.graph.edits.state.explicit import (
    Inference,
    SavedVariables,
    with_explicit_state,
)
from modelkiln.conversion.sources.tensorflow.graph.edits.table_handles import localise_tables
from modelkiln.conversion.sources.tensorflow.graph.reading.graph_def import graph_from_proto
from modelkiln.conversion.sources.tensorflow.graph.reading.inlining import inline_calls
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import refuse_unsafe
from modelkiln.conversion.sources.tensorflow.graph.reading.tables import Table
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    make_constant,
    make_node,
    make_placeholder,
    make_variable,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.variable_uses import writers
from modelkiln.conversion.sources.tensorflow.keras.variables import recurrent_state_of_any_batch, variables_of

ModelCall = Callable[[list[Any]], list[Any]]


def call_of(model: Any, *, takes_any_size: bool) -> ModelCall:
    """The model as predict() calls it, with flat lists of inputs and outputs."""
    for part in model._flatten_layers() if takes_any_size else ():
        if hasattr(part, "layers"):  # A model checks its input's shape before any of its layers sees it.
            part.input_spec = None

    def call(tensors: list[Any]) -> list[Any]:
        return list(tf.nest.flatten(model(tensors[0] if len(tensors) == 1 else tensors, training=False)))

    return call


@dataclass(frozen=True)
class Traced:
    """A model's frozen graph, and what stands for its state in the model itself."""

    frozen: Frozen
    variables: list[Any]  # One for each piece of state.
    edits: Collection[Edit]


def trace(
    model: Any, call: ModelCall, inputs: list[TensorSpec], output_names: list[str], *, has_own_code: bool
) -> Traced:
    """Trace and freeze a model. The batch is left free even where the model fixes it, so nothing bakes it in."""
    with recurrent_state_of_any_batch(model) as stand_ins:
        function = _concrete(call, inputs, has_own_code=has_own_code)
    graph = graph_from_proto(_with_functions_renumbered(function.graph.as_graph_def()))
    refuse_unsafe(graph)
    inline_calls(graph)

    variables = {id(variable.handle): variable for variable in function.variables}
    variables |= {id(stand_in.handle): own for stand_in, own in stand_ins}
    by_node, values, resources = {}, {}, {}
    for outer, inner in function.graph.captures:
        name = inner.op.name
        if id(outer) in variables:
            by_node[name] = variables[id(outer)]
            values[name] = np.asarray(by_node[name].numpy())
            graph.put(make_variable(name, values[name], by_node[name].shape))
        elif outer.dtype == tf.resource:
            resources[name] = outer
        else:
            graph.put(make_constant(name, outer.numpy()))

    outputs = {name: tensor.name for name, tensor in zip(output_names, function.outputs, strict=True)}
    graph.stated_shapes |= {
        tensor.name: tensor.shape.as_list() for tensor in function.outputs if tensor.shape.rank is not None
    }
    taken = [*(spec.name for spec in inputs), *outputs]
    inference = _explicit(graph, model, by_node, list(outputs.values()), taken)
    graph = inference.graph
    freeze(graph, {name: value for name, value in values.items() if name in graph.nodes})
    placeholders = {spec.name: tensor.op.name for spec, tensor in zip(inputs, function.inputs, strict=False)}
    for spec in inputs:
        graph.put(make_placeholder(placeholders[spec.name], tf.as_dtype(spec.dtype).as_datatype_enum, spec.shape))
    state = list(inference.state.values())
    frozen = Frozen(graph, placeholders, outputs, _tables(graph, resources), state, inference.rewritten)
    return Traced(frozen, [by_node[name] for name in inference.state], inference.edits)


def _concrete(call: ModelCall, inputs: list[TensorSpec], *, has_own_code: bool) -> Any:
    def with_shapes(shapes: list[Any]) -> Any:
        signature = [tf.TensorSpec(shape, inputs[at].dtype, f"input_{at}") for at, shape in enumerate(shapes)]
        # As in predict(), AutoGraph turns the author's own `if` on a tensor into a branch. Keras's layers have none.
        return tf.function(call, autograph=has_own_code).get_concrete_function(signature)

    try:
        return with_shapes([[None, *(spec.shape or [])[1:]] for spec in inputs])
    except ValueError:
        if not has_own_code:
            raise
        return with_shapes([spec.shape for spec in inputs])  # The author's state may have a row for each example.


def _explicit(graph: Graph, model: Any, variables: dict[str, Any], outputs: list[str], taken: list[str]) -> Inference:
    """The inference graph. A random layer's seed is no state, and nor are the averages of a batch's statistics."""
    analysed = graph.copy()
    drop_averaging(analysed)
    written = writers(analysed).keys()
    held = variables_of(model) if written else {}
    labels = {name: held.get(id(variables[name].handle), (variables[name].name,))[0] for name in written}
    unread = written - analysed.ancestors(outputs)
    seeds = [name for name in written if "seed_generator_state" in variables[name].name]
    if written <= {*unread, *seeds}:
        return Inference(inference_part(graph, outputs))
    saved = SavedVariables(lambda name: np.array(variables[name].numpy()), labels.__getitem__, seeds)
    return with_explicit_state(analysed, outputs, (), saved, taken)


def _with_functions_renumbered(proto: Any) -> Any:
    """Number the functions afresh. Their numbers count all earlier traces, and would change the result's bytes."""
    functions = sorted(proto.library.function, key=lambda each: natural_order(each.signature.name.rpartition("_")[2]))
    names = {
        each.signature.name: f"{each.signature.name.rstrip('0123456789')}{number}"
        for number, each in enumerate(functions)
    }
    for function in functions:
        function.signature.name = names[function.signature.name]
    for node in (*proto.node, *(node for function in functions for node in function.node_def)):
        node.op = names.get(node.op, node.op)
        for called in (each for value in node.attr.values() for each in (value.func, *value.list.func) if each.name):
            called.name = names.get(called.name, called.name)
    proto.library.ClearField("gradient")
    return proto


def _tables(graph: Graph, resources: dict[str, Any]) -> dict[str, Table]:
    tables = {}
    for name, (key_type, value_type) in localise_tables(graph.copy(), resources.keys() & graph.nodes.keys()).items():
        tables[name] = _content(resources[name], key_type, value_type, name.removesuffix("/table_handle"))
        graph.put(make_node(name, "HashTableV2", key_dtype=key_type, value_dtype=value_type))
    return tables


def _content(handle: Any, key_type: int, value_type: int, place: str) -> Table:
    try:
        content = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=key_type, Tvalues=value_type)
    except tf.errors.AbortedError as error:  # The table was never filled.
        message = f"The file lacks the vocabulary for {place}. Keras 3 leaves an adapted one out of an .h5 file."
        raise ModelkilnError("missing_files", message, "Save the adapted model as a .keras file.") from error
    return Table.in_key_order(*(tensor.numpy() for tensor in content))
