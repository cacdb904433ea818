"""Decide where the inference graph begins and ends."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import tensorflow as tf

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.options import InputOption
from modelkiln.conversion.core.names import unknown_name
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.tensorflow.graph.analysis import inputs, switches
from modelkiln.conversion.sources.tensorflow.graph.analysis.predictions import Prediction, Predictions, find_predictions
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    control_inputs,
    data_inputs,
    definition,
    node_name,
    output_types,
    port,
    shape_of,
    tensor_name,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import PLACEHOLDERS


@dataclass(frozen=True)
class SignatureDef:
    """A saved signature: tensors by the names that the model's users know."""

    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Endpoints:
    """The inputs and outputs of the inference graph."""

    graph: Graph  # Whole, but with a placeholder at every way in.
    input_names: dict[str, str]  # By placeholder.
    asked_inputs: dict[str, InputOption]  # By placeholder.
    from_pipeline: set[str]
    before_pipeline: list[str]  # The names of the author's own inputs, if a pipeline's results take their place.
    constants: dict[str, Array]  # By placeholder.
    outputs: dict[str, str]  # Tensors, by the name that the result gives them.
    declared_inputs: set[str]  # The placeholders of a signature's inputs, but for those that only feed a pipeline.
    declared_outputs: list[str]  # The tensors of a signature's outputs, whichever the caller wants.
    is_declared: bool  # Whether the graph is read through a signature.
    uploaded_names: dict[str, str]  # For inputs and outputs, the tensor of the uploaded graph that each stands for.


def find_endpoints(graph: Graph, signature: SignatureDef, marked: Collection[str], context: Context) -> Endpoints:
    options, graph = context.options, graph.copy()
    piped = inputs.pipeline_outputs(graph)
    names = {tensor: key for tensor, key in piped.items() if key}
    names |= {tensor: key for key, tensor in signature.inputs.items()}
    known = {name: tensor for tensor, name in names.items()}
    asked = {_resolve(graph, entry.name, known): entry for entry in options.inputs}
    fixed = {_resolve(graph, name, known): value for name, value in options.constants.items()}
    outputs = {
        _public(name, tensor, signature): tensor
        for name in options.outputs
        if (tensor := _resolve(graph, name, signature.outputs))
    }

    placeholders = [f"{node.name}:0" for node in graph if node.op in PLACEHOLDERS]
    ways_in = [*placeholders, *piped, *inputs.defaults_that_are_inputs(graph), *signature.inputs.values(), *fixed]
    mapped = inputs.fed_through_a_pipeline(graph)
    datasets = [node.name for node in graph if node.op == "MakeIterator"]
    bypassed = [
        each for each in signature.inputs.values() if each not in piped and _feeds(graph, each, [*piped, *datasets])
    ]
    declared = [tensor for tensor in signature.inputs.values() if tensor not in bypassed]
    stands_for = inputs.cut(graph, dict.fromkeys(ways_in) | asked)
    placeholder_of = {tensor: name for name, tensor in stands_for.items()}
    constants = {
        placeholder_of[tensor]: _as_value(graph, placeholder_of[tensor], value) for tensor, value in fixed.items()
    }
    asked_inputs = {placeholder_of[tensor]: entry for tensor, entry in asked.items()}

    outputs = outputs or signature.outputs
    if not outputs:
        data = _data_inputs(graph, stands_for.keys() - constants.keys())
        chosen = _choose(find_predictions(graph, data, marked), asked_inputs, stands_for, context)
        outputs = {tensor: tensor for tensor in chosen}
    ends = {name: tensor_name(placeholder_of.get(tensor) or _alone(graph, tensor)) for name, tensor in outputs.items()}
    return Endpoints(
        graph=graph,
        input_names={name: names.get(tensor, tensor) for name, tensor in stands_for.items()},
        asked_inputs=asked_inputs,
        from_pipeline={placeholder_of[tensor] for tensor in piped},
        before_pipeline=[names.get(tensor, tensor) for tensor in dict.fromkeys([*bypassed, *mapped])],
        constants=constants,
        outputs=ends,
        declared_inputs={placeholder_of[tensor] for tensor in declared},
        declared_outputs=list(signature.outputs.values()),
        is_declared=bool(signature.outputs),
        uploaded_names={f"{name}:0": tensor for name, tensor in stands_for.items()}
        | {ends[name]: tensor for name, tensor in outputs.items()},
    )


def _feeds(graph: Graph, tensor: str, others: Collection[str]) -> bool:
    return node_name(tensor) in graph.ancestors(others)


def _resolve(graph: Graph, typed: str, known: Mapping[str, str]) -> str:
    if tensor := known.get(typed) or known.get(typed.removesuffix(":0")):
        return tensor
    name, _, number = typed.partition(":")
    node = graph.nodes.get(name)
    if node is not None and (number.isdecimal() or not number):
        tensor = f"{name}:{int(number or 0)}"
        if definition(node.op) is None or port(tensor) < len(output_types(node)):
            return tensor
    with_results = [node.name for node in graph if output_types(node) and node.op != "Const"]
    raise unknown_name(typed, [*known, *with_results], "tensor")


def _alone(graph: Graph, tensor: str) -> str:
    """One of a call's results, without the others coming along."""
    node = graph.producer(tensor)
    return data_inputs(node)[port(tensor)] if node.op == "IdentityN" and not control_inputs(node) else tensor


def _public(typed: str, tensor: str, signature: SignatureDef) -> str:
    key = typed.removesuffix(":0")
    return key if key in signature.outputs else tensor


def _as_value(graph: Graph, placeholder: str, given: object) -> Array:
    node = graph.nodes[placeholder]
    dtype, shape = tf.as_dtype(node.attr["dtype"].type), shape_of(node.attr["shape"].shape)
    try:
        if dtype == tf.string:
            value = np.char.encode(np.array(given, str)).astype(object)
        else:
            # Through JSON, "0.5" and "False" mean what they say.
            numbers = np.array(json.loads(given.lower()) if isinstance(given, str) else given, np.float64)
            value = numbers.astype(dtype.as_numpy_dtype)
            if not np.isfinite(numbers).all() or not (dtype.is_floating or np.array_equal(value, numbers)):
                raise ValueError(f"it is not a {dtype.name}")
        if shape is not None and not tf.TensorShape(shape).is_compatible_with(value.shape):
            value = np.broadcast_to(value, [size if isinstance(size, int) else 1 for size in shape])
    except (ValueError, TypeError) as error:
        message = (
            f"{placeholder} takes {dtype.name} of shape {shape}, and cannot be fixed at {given!r:.80}: {gist(error)}"
        )
        raise ModelkilnError("invalid_options", message, "Correct the value in `constants`.") from error
    return value


def _data_inputs(graph: Graph, placeholders: Collection[str]) -> list[str]:
    """The placeholders that may hold examples, as opposed to switches and scalar settings."""
    settings = {*switches.find_flags(graph), *switches.find_dropout_amounts(graph)}
    others = [graph.nodes[name] for name in graph.nodes if name in placeholders and name not in settings]
    data = [node for node in others if shape_of(node.attr["shape"].shape) != [] or node.attr["dtype"].type == tf.string]
    consumers = graph.consumers()
    return [node.name for node in ([node for node in data if consumers[node.name]] or others)]


def _choose(
    found: Predictions, asked_inputs: Collection[str], stands_for: Mapping[str, str], context: Context
) -> list[str]:
    predictions = found.likely
    likely = [tensor for entry in predictions for tensor in entry.tensors]
    context.findings.candidate_outputs = list(dict.fromkeys([*likely, *found.doubtful]))
    fed = [entry for entry in predictions if not entry.inputs.isdisjoint(asked_inputs)]
    groups: list[list[Prediction]] = []
    for entry in fed or predictions:
        related = [group for group in groups if any(entry.inputs & other.inputs for other in group)]
        groups = [*(group for group in groups if group not in related), [*chain.from_iterable(related), entry]]
    readings = [[tensor for entry in group for tensor in entry.tensors] for group in groups]
    if not readings:
        message = "No tensor in the graph looks like a prediction made from an input."
        raise ModelkilnError("needs_options", message, "Name the tensors with `inputs` and `outputs`.")
    if len(readings) > 1 and not fed:
        sources = [sorted({stands_for[name] for entry in group for name in entry.inputs}) for group in groups]
        networks = [f"{listed(ends, limit=3)} from {listed(ins)}" for ends, ins in zip(readings, sources, strict=True)]
        raise ModelkilnError(
            "needs_options",
            f"The graph holds {len(readings)} networks with separate inputs: {'; '.join(networks)}.",
            "Choose with `outputs`.",
            suggested_options=[{"outputs": tensors} for tensors in (*readings, list(chain.from_iterable(readings)))],
        )
    chosen = list(chain.from_iterable(readings))
    context.findings.record(_output_edit(chosen, found.doubtful))
    return chosen


def _output_edit(chosen: list[str], doubtful: list[str]) -> Edit:
    summary = f"Took {listed(chosen)} as output"
    if doubtful:
        summary += (
            f". The graph does not show whether {listed(doubtful)} is an output or is only for training. "
            "Naming the tensors that you want in `outputs` settles it."
        )
        return Edit.assumed("output_choice", summary, "No signature names the outputs.", chosen)
    evidence = "No signature names the outputs. What follows these tensors ends in a loss, a metric or a summary."
    return Edit.inferred("output_choice", f"{summary}: the end of the network.", evidence, chosen)
