"""A Keras `.h5` or `.keras` file, or a JSON architecture with its weights."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import tensorflow as tf

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.conversion.core.input_shapes import cannot_become
from modelkiln.conversion.core.relaxed_shapes import RelaxedShapes
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import Array, Context, RunError, Source
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.reading.tables import FILL_TABLES
from modelkiln.conversion.sources.tensorflow.graph.running.channels_last import is_channels_first
from modelkiln.conversion.sources.tensorflow.graph.running.session import Session, as_array
from modelkiln.conversion.sources.tensorflow.keras import compatibility, cutting, stand_ins
from modelkiln.conversion.sources.tensorflow.keras.architecture import layers_in
from modelkiln.conversion.sources.tensorflow.keras.files import KerasFiles, read_files
from modelkiln.conversion.sources.tensorflow.keras.safety import vet
from modelkiln.conversion.sources.tensorflow.keras.tracing import Call, trace
from modelkiln.conversion.sources.tensorflow.source import TensorFlowSource

_LAYOUT_CHANGE = "The model runs as its traced graph, turned to channels last: Keras 2 cannot run it on a CPU."


def load(found: FoundModel, context: Context) -> Source:
    context.refuse_options("constants", "signature", "moving_averages")
    files = read_files(found, context)
    # Both read each other's files without complaint, and give some names, such as hard_sigmoid, another meaning.
    keras = import_module("keras" if files.writer.release >= (3,) else "tf_keras")
    context.findings.decisions.append(f"Read the model as Keras {files.writer.version} meant it.")
    model, changes = _load_model(files, keras, found, context)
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
    runner = _Runner(call if runs_on_cpu else None, frozen, context.limits.trial_seconds)
    changes += [] if runs_on_cpu else [_LAYOUT_CHANGE]
    source = TensorFlowSource(
        frozen,
        runner,
        changes,
        offers_frozen_graph=False,
        cut_name=lambda tensor: cutting.layer_ending_in(tensor, model, frozen.graph),
    )
    source.traits.saved_shapes = relaxed.saved_shapes
    return source


def _trace_relaxed(model: Any, call: Call, relaxed: RelaxedShapes, output_names: list[str]) -> Frozen:
    for part in model._flatten_layers():
        if hasattr(part, "layers"):  # A model checks its input's shape before any of its layers sees it.
            part.input_spec = None
    try:
        return trace(call, relaxed.inputs, output_names)
    except (ValueError, TypeError) as error:
        spec = next(spec for spec in relaxed.inputs if spec.name in relaxed.saved_shapes)
        why = f"Keras refuses other sizes ({gist(error, 200)})"
        raise cannot_become(spec.name, relaxed.saved_shapes[spec.name], spec.shape or [], why) from error


def _load_model(files: KerasFiles, keras: Any, found: FoundModel, context: Context) -> tuple[Any, list[str]]:
    architecture, supplied = copy.deepcopy(files.architecture), stand_ins.custom_objects(keras)
    try:
        changes = compatibility.restore_meaning(architecture, files.writer, context.findings)
        kinds = Counter(layer["class_name"] for layer in layers_in(architecture))
        context.findings.operators = dict(kinds.most_common())
        vet(architecture, files.writer, keras, supplied)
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
    return model, changes


class _Runner:
    """Outputs come from Keras itself. Inner tensors exist only in the traced graph, so they come from that."""

    def __init__(self, call: Call | None, frozen: Frozen, seconds: float) -> None:
        self._call, self._frozen, self._seconds = call, frozen, seconds

    @cached_property
    def _session(self) -> Session:
        session = Session(self._frozen.standalone(), self._seconds)
        session.execute([FILL_TABLES] if self._frozen.tables else [])
        return session

    def run(self, tensors: Sequence[str], feed: Mapping[str, Array]) -> list[Array]:
        inputs, outputs = [f"{node}:0" for node in self._frozen.inputs.values()], list(self._frozen.outputs.values())
        if self._call is None or feed.keys() != set(inputs) or not set(tensors) <= set(outputs):
            return self._session.run(tensors, feed)
        try:
            results = self._call([tf.constant(feed[name]) for name in inputs])
        except (tf.errors.OpError, ValueError) as error:
            raise RunError(gist(error)) from error
        return [as_array(results[outputs.index(tensor)].numpy()) for tensor in tensors]
