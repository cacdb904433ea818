"""Load a Keras `.h5` or `.keras` file, or a JSON architecture with its weights.

The original is the loaded model. The exporter gets a frozen copy of its graph and weights, and never the model itself.
"""

import copy
from collections import Counter
from importlib import import_module
from typing import Any

import tensorflow as tf

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.conversion.core.input_shapes import cannot_become
from modelkiln.conversion.core.relaxed_shapes import RelaxedShapes
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.running.channels_last import is_channels_first
from modelkiln.conversion.sources.tensorflow.keras import compatibility, cutting, stand_ins
from modelkiln.conversion.sources.tensorflow.keras.architecture import layers_in
from modelkiln.conversion.sources.tensorflow.keras.files import KerasFiles, read_files
from modelkiln.conversion.sources.tensorflow.keras.runner import KerasRunner
from modelkiln.conversion.sources.tensorflow.keras.safety import refuse_unsafe_layers
from modelkiln.conversion.sources.tensorflow.keras.tracing import ModelCall, trace
from modelkiln.conversion.sources.tensorflow.source import make_source


def load(found: FoundModel, context: Context) -> Source:
    files = read_files(found, context)
    # Both read each other's files without complaint, and give some names, such as hard_sigmoid, another meaning.
    keras = import_module("keras" if files.writer.release >= (3,) else "tf_keras")
    summary = f"Read the model as Keras {files.writer.version} meant it."
    context.findings.record(Edit.inferred("compatibility", summary, "The file states that version, or has its style."))
    model = _load_model(files, keras, found, context)
    model, inputs, output_names = cutting.cut(model, keras, context.options)

    def call(tensors: list[Any]) -> list[Any]:
        return list(tf.nest.flatten(model(tensors[0] if len(tensors) == 1 else tensors, training=False)))

    relaxed = RelaxedShapes(inputs, context.options)
    frozen = (
        _trace_relaxed(model, call, relaxed, output_names)
        if relaxed.saved_shapes
        else trace(call, inputs, output_names)
    )
    runs_on_cpu = not any(map(is_channels_first, frozen.graph))
    if not runs_on_cpu:
        summary = "The original runs as its traced graph, turned to channels last."
        edit = Edit.inferred("layout", summary, "Keras 2 cannot run a channels-first model on a CPU.")
        context.findings.record(edit.on_both_sides())
    return make_source(
        frozen,
        KerasRunner(call if runs_on_cpu else None, frozen, context.limits.trial_seconds),
        relaxed.saved_shapes,
        offers_frozen_graph=False,
        cut_name=lambda tensor: cutting.layer_ending_in(tensor, model, frozen.graph),
    )


def _trace_relaxed(model: Any, call: ModelCall, relaxed: RelaxedShapes, output_names: list[str]) -> Frozen:
    for part in model._flatten_layers():
        if hasattr(part, "layers"):  # A model checks its input's shape before any of its layers sees it.
            part.input_spec = None
    try:
        return trace(call, relaxed.inputs, output_names)
    except (ValueError, TypeError) as error:
        spec = next(spec for spec in relaxed.inputs if spec.name in relaxed.saved_shapes)
        why = f"Keras refuses other sizes ({gist(error, 200)})"
        raise cannot_become(spec.name, relaxed.saved_shapes[spec.name], spec.shape or [], why) from error


def _load_model(files: KerasFiles, keras: Any, found: FoundModel, context: Context) -> Any:
    architecture, supplied = copy.deepcopy(files.architecture), stand_ins.custom_objects(keras)
    try:
        compatibility.make_compatible(architecture, files.writer, context.findings)
        kinds = Counter(layer["class_name"] for layer in layers_in(architecture))
        context.findings.operators = dict(kinds.most_common())
        refuse_unsafe_layers(architecture, files.writer, keras, supplied)
        model = keras.models.load_model(files.write_with(architecture, context.scratch), supplied, compile=False)
    except (ValueError, TypeError, KeyError, IndexError, AttributeError, OSError, NotImplementedError) as error:
        names = " with ".join(file.name for file in found.files)
        hint = (
            "If the architecture and the weights are separate files, check that they belong together. Otherwise load "
            "the model with the Keras that saved it, export a SavedModel, and upload that."
        )
        raise ModelkilnError("corrupt_model", f"Keras cannot load {names}: {gist(error)}", hint) from error
    if files.writer.backend == "theano" and files.writer.release < (3,):
        compatibility.flip_theano_kernels(model)
    return model
