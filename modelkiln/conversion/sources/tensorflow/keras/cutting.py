"""A Keras model's inputs and outputs, which go by the names of layers."""

import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Options
from modelkiln.contract.report import Findings, TensorSpec
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import node_name
from modelkiln.conversion.sources.tensorflow.keras.io_names import about_names, named


def cut(model: Any, keras: Any, options: Options, findings: Findings) -> tuple[Any, list[TensorSpec], list[str]]:
    """The part of the model that the options ask for, with flat lists of inputs and outputs."""
    if not getattr(model, "inputs", None):
        message = "The model was saved before it was given an input shape."
        raise ModelkilnError("missing_files", message, "Start the model with keras.Input(shape), and save it again.")
    inputs, outputs = named(model.inputs), named(model.outputs)
    layers = {layer.name: layer for layer in model.layers}

    def tensor_of(typed: str, by_name: Mapping[str, Any]) -> tuple[str, Any]:
        name = match_name(typed, [*by_name, *layers], "layer")
        return name, by_name[name] if name in by_name else _last_result(layers[name], model, findings)

    used = _needed(outputs.values(), inputs.values())
    # The author declared these, so only a cut that leaves an input without a use removes it.
    never_used = {id(tensor) for tensor in inputs.values()} - used
    outputs = dict(tensor_of(name, outputs) for name in options.outputs) or outputs
    asked = dict(tensor_of(entry.name, inputs) for entry in options.inputs)
    cuts = {name: tensor for name, tensor in asked.items() if name not in inputs}
    inputs = cuts | inputs
    needed = _needed(outputs.values(), inputs.values()) | never_used
    inputs = {name: tensor for name, tensor in inputs.items() if id(tensor) in needed}
    if idle := [entry.name for entry in options.inputs if entry.name.removesuffix(":0") not in inputs]:
        message = f"The outputs ({', '.join(outputs)}) do not depend on {', '.join(idle)}."
        raise ModelkilnError("invalid_options", message, "Correct `inputs` or `outputs`.")
    findings.record(*about_names(model, inputs, outputs, options), *_about_masks(cuts))
    specs = [
        TensorSpec(name=name, dtype=tf.as_dtype(tensor.dtype).name, shape=list(tensor.shape))
        for name, tensor in inputs.items()
    ]
    sources = list(inputs.values())
    return keras.Model(sources[0] if len(sources) == 1 else sources, list(outputs.values())), specs, list(outputs)


def _about_masks(cuts: Mapping[str, Any]) -> list[Edit]:
    """Warn of the cuts at which Keras passes a mask beside the tensor."""
    masked = [name for name, tensor in cuts.items() if getattr(tensor, "_keras_mask", None) is not None]
    summary = (
        f"The mask that goes with {listed(masked)} is lost at the cut, so later layers no longer skip padding. Give "
        "the converted model only unpadded inputs, or name a layer before the mask in `inputs`."
    )
    return [Edit.assumed("cut", summary, "An input has no mask.", masked).on_both_sides()] if masked else []


def _last_result(layer: Any, model: Any, findings: Findings) -> Any:
    """The first result of a layer's last call in this model."""
    own = {id(call) for calls in getattr(model, "_functional", model)._nodes_by_depth.values() for call in calls}
    results = [tf.nest.flatten(call.output_tensors) for call in layer._inbound_nodes if id(call) in own]
    if (count := sum(map(len, results))) > 1:
        summary = (
            f"{layer.name} makes {count} tensors, and the model is cut at the first result of its last call. "
            "To cut elsewhere, name a layer before or after it in `inputs` or `outputs`."
        )
        findings.record(
            Edit.assumed("cut", summary, "A layer's name does not say which of its tensors is meant.", [layer.name])
        )
    return results[-1][0]


def _needed(outputs: Any, inputs: Any) -> set[int]:
    """The ids of the tensors that the outputs are computed from, looking no further back than the inputs."""
    stops, pending = {id(tensor) for tensor in inputs}, list(outputs)
    found: set[int] = set()
    while pending:
        tensor = pending.pop()
        if id(tensor) not in found and id(tensor) not in stops:
            layer, call_number, _ = tensor._keras_history
            call = layer._inbound_nodes[call_number]
            pending += getattr(call, "keras_inputs", None) or tf.nest.flatten(call.input_tensors)
        found.add(id(tensor))
    return found


def layer_ending_in(tensor: str, model: Any, graph: Graph) -> str | None:
    """The layer whose result is this tensor of the traced graph, if there is one."""
    scope = [*tensor.split("/"), ""][1]
    if all(f"/{scope}/" in user.name for user in graph.consumers()[node_name(tensor)]):
        return None
    names = {layer.name for layer in model.layers}
    is_keras_3 = type(model).__module__.startswith("keras.")  # It numbers the scope of a layer that it calls again.
    spellings = (re.sub(r"_\d+$", "", scope), scope) if is_keras_3 else (scope,)
    return next((name for name in spellings if name in names), None)
