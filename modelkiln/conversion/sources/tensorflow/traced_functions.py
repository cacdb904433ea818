"""Give a signature to a TensorFlow 2 SavedModel that was saved without one, from its traced function."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import nested_structure_coder

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.tensorflow.graph.analysis.endpoints import SignatureDef
from modelkiln.conversion.sources.tensorflow.graph.reading.inlining import inline_calls
from modelkiln.conversion.sources.tensorflow.graph.reading.variables import saver_locations
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import make_node, make_placeholder

_SAVE_WITH_A_SIGNATURE = (
    "Save it with one: "
    "tf.saved_model.save(model, path, signatures=tf.function(model).get_concrete_function(tf.TensorSpec(shape)))."
)
# Keras adds these to every model that it saves.
_KERAS_INTERNALS = ("call_and_return_all_conditional_losses", "_default_save_signature")


def call_traced_function(graph: Graph, objects: Any, restore_op: str, context: Context) -> SignatureDef:
    """Add a call of the function to the graph, and return the call's inputs and outputs."""
    traces = dict(_traces(objects))
    context.findings.signatures = list(traces)
    if not traces:
        raise ModelkilnError(
            "missing_files", "The SavedModel has no signature and no traced function.", _SAVE_WITH_A_SIGNATURE
        )
    if len(traces) > 1 and not context.options.signature:
        raise ModelkilnError(
            "needs_options",
            f"The SavedModel has no signature, and several traced functions: {listed(traces)}.",
            "Choose one with the `signature` option.",
            suggested_options=[{"signature": name} for name in traces],
        )
    name = match_name(context.options.signature or next(iter(traces)), traces, "traced function")
    summary = f"The SavedModel has no signature; took its traced function {name}."
    context.findings.record(
        Edit.asked("signature_choice", summary, "signature")
        if context.options.signature
        else Edit.inferred("signature_choice", summary, "It is the only one that was not traced for training.")
    )
    trace, function = objects.concrete_functions[traces[name]], graph.functions[traces[name]].signature

    specs = [
        spec
        for spec in tf.nest.flatten(_decoded(trace.canonicalized_input_signature))
        if isinstance(spec, tf.TensorSpec)
    ]
    inputs = {}
    for spec, argument in zip(specs, function.input_arg, strict=False):
        placeholder = make_placeholder(
            graph.unused_name(argument.name),
            argument.type,
            spec.shape.as_list() if spec.shape.rank is not None else None,
        )
        graph.put(placeholder)
        inputs[spec.name or argument.name] = f"{placeholder.name}:0"
    captures = _captured_nodes(graph, objects, restore_op)
    if len(specs) + len(trace.bound_inputs) != len(function.input_arg) or not captures.keys() >= set(
        trace.bound_inputs
    ):
        message = (
            f"The SavedModel has no signature, and its function {name} uses more than dense tensors and variables."
        )
        raise ModelkilnError("missing_files", message, _SAVE_WITH_A_SIGNATURE)

    arguments = [*inputs.values(), *(captures[number] for number in trace.bound_inputs)]
    call = make_node(graph.unused_name("model"), "StatefulPartitionedCall", arguments)
    call.attr["Tin"].list.type.extend(argument.type for argument in function.input_arg)
    call.attr["Tout"].list.type.extend(result.type for result in function.output_arg)
    call.attr["f"].func.name = function.name
    graph.put(call)
    results = _decoded(trace.output_signature)
    is_named = isinstance(results, dict) and len(results) == len(function.output_arg)
    names = sorted(results) if is_named else [f"output_{number}" for number in range(len(function.output_arg))]
    return SignatureDef(inputs, {name: f"{call.name}:{number}" for number, name in enumerate(names)})


def _decoded(structure: Any) -> Any:
    return nested_structure_coder.decode_proto(structure)


def _traces(objects: Any) -> Iterator[tuple[str, str]]:
    """The root object's functions, each trace under a name of its own. Traces for training are left out."""
    for child in objects.nodes[0].children:
        saved = objects.nodes[child.node_id]
        traces = [
            *saved.function.concrete_functions,
            *filter(None, [saved.bare_concrete_function.concrete_function_name]),
        ]
        traces = [name for name in traces if not _is_for_training(objects.concrete_functions[name], saved.function)]
        for number, name in enumerate(traces if child.local_name not in _KERAS_INTERNALS else []):
            yield f"{child.local_name}_{number}" if len(traces) > 1 else child.local_name, name


def _is_for_training(trace: Any, function: Any) -> bool:
    if not function.concrete_functions:
        return False
    positional, keywords = _decoded(trace.canonicalized_input_signature)
    names = _decoded(function.function_spec.fullargspec).args[1 if function.function_spec.is_method else 0 :]
    return (dict(zip(names, positional, strict=False)) | keywords).get("training") is True


def _captured_nodes(graph: Graph, objects: Any, restore_op: str) -> dict[int, str]:
    """The graph's node for each saved variable and constant. A variable is known by its path from the root."""
    paths, pending = {0: ""}, [0]
    for number in pending:
        for child in objects.nodes[number].children:
            if child.node_id not in paths:
                paths[child.node_id] = f"{paths[number]}{child.local_name.replace('.', '..').replace('/', '.S')}/"
                pending.append(child.node_id)
    saver = graph.pruned([restore_op])
    inline_calls(saver)
    locations = saver_locations(saver, restore_op)
    by_key = {location.key: variable for variable, location in locations.items()}
    nodes = {
        number: objects.nodes[number].constant.operation or by_key.get(f"{paths.get(number)}.ATTRIBUTES/VARIABLE_VALUE")
        for number in range(len(objects.nodes))
    }
    return {number: name for number, name in nodes.items() if name}
