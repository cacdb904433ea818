"""Load a Keras `.h5` or `.keras` file, or a JSON architecture with its weights.

The original is the loaded model. The exporter gets a frozen copy of its graph and weights, and never the model itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from typing import Any

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.report import Findings, TensorSpec
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.input_shapes import cannot_become
from modelkiln.conversion.core.relaxed_shapes import RelaxedShapes
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import stateful_model
from modelkiln.conversion.sources.tensorflow.graph.running.channels_last import is_channels_first
from modelkiln.conversion.sources.tensorflow.keras import compatibility, cutting
from modelkiln.conversion.sources.tensorflow.keras.files import Writer, read_files
from modelkiln.conversion.sources.tensorflow.keras.loading import Loaded, load_in_order, load_model
from modelkiln.conversion.sources.tensorflow.keras.own_code import own_objects, with_inputs
from modelkiln.conversion.sources.tensorflow.keras.runner import EagerRunner, KerasOriginal, KerasRunner
from modelkiln.conversion.sources.tensorflow.keras.tracing import ModelCall, Traced, call_of, trace
from modelkiln.conversion.sources.tensorflow.keras.unsaved_values import about_unsaved_arguments, refuse_random_values
from modelkiln.conversion.sources.tensorflow.keras.untouched import load_untouched
from modelkiln.conversion.sources.tensorflow.keras.variables import SavedValues, possible_state
from modelkiln.conversion.sources.tensorflow.keras.weights_beside import with_chosen_weights
from modelkiln.conversion.sources.tensorflow.keras.wired_training import with_batch_statistics
from modelkiln.conversion.sources.tensorflow.source import make_source

_NO_CHANNELS_FIRST = "Keras 2 cannot run a channels-first model on a CPU."


def load(found: FoundModel, context: Context) -> Source:
    files = read_files(found, context)
    keras = keras_for(files.writer, context.findings)
    if context.options.code:
        files = replace(files, own_objects=own_objects(files.architecture, keras, found, context))
    files = with_chosen_weights(files, keras, found, context)
    files, loaded = load_in_order(files, keras, found, context)
    if files.own_objects:
        context.findings.record(*about_unsaved_arguments(files.architecture, files.own_objects, keras))
        unrecorded = replace(context, findings=Findings())
        refuse_random_values(loaded.model, lambda: load_model(files, keras, found, unrecorded).model)
    return source_of(loaded, files.writer, keras, context, lambda: load_untouched(files, loaded, keras, context))


def keras_for(writer: Writer, findings: Findings) -> Any:
    """The module of Keras 2 or 3. Each reads the other's files, and gives names like hard_sigmoid its own meaning."""
    evidence = (
        "The file states it."
        if writer.is_stated or writer.is_tfjs
        else "Only that version of Keras saves settings with these names."
    )
    findings.record(Edit.inferred("compatibility", f"Read the model as {writer} meant it.", evidence))
    return import_module("keras" if writer.release >= (3,) else "tf_keras")


def source_of(
    loaded: Loaded, writer: Writer, keras: Any, context: Context, load_whole: Callable[[], Any | None] = lambda: None
) -> Source:
    """Both halves for a loaded model. `load_whole` gives the upload without our edits, if that proves anything."""
    findings = context.findings
    compatibility.adjust_loaded(loaded.model, loaded.architecture, writer)

    def cut(whole: Any, findings: Findings) -> tuple[Any, list[TensorSpec], list[str]]:
        whole = with_inputs(whole, loaded.architecture, keras, context) if context.options.code else whole
        return cutting.cut(whole, keras, context.options, findings)

    model, inputs, output_names = cut(loaded.model, findings)

    relaxed = RelaxedShapes(inputs, context.options)
    call = call_of(model, takes_any_size=bool(relaxed.saved_shapes))
    with _batch_statistics_unfused(loaded):
        traced = _trace(model, call, relaxed, output_names, has_own_code=bool(context.options.code))
    findings.record(*traced.edits)
    frozen = traced.frozen
    runs_on_cpu = not any(map(is_channels_first, frozen.graph))
    if not runs_on_cpu and frozen.state:
        hint = 'Build it with data_format="channels_last", or upload a SavedModel of it.'
        why = f"{_NO_CHANNELS_FIRST} Nothing could check the result."
        raise stateful_model((piece.input.removeprefix("state.") for piece in frozen.state), why, hint)
    if not runs_on_cpu:
        summary = "The original runs as its traced graph, converted to channels last."
        edit = Edit.inferred("layout", summary, _NO_CHANNELS_FIRST)
        findings.record(edit.on_both_sides())
    source = make_source(
        frozen,
        KerasRunner(call if runs_on_cpu else None, frozen, SavedValues(traced.variables), context.limits.trial_seconds),
        relaxed.saved_shapes,
        offers_frozen_graph=False,
        cut_name=lambda tensor: cutting.layer_ending_in(tensor, model, frozen.graph),
    )

    def untouched_runner() -> EagerRunner | None:
        if not runs_on_cpu:
            raise RunError(_NO_CHANNELS_FIRST)
        if (whole := load_whole()) is None:
            return None
        try:
            part = cut(whole, Findings())[0]
        except ModelkilnError as error:  # The options name a Keras 1 model's input, which Keras 2 calls otherwise.
            raise RunError(gist(error)) from error
        part_call = call_of(part, takes_any_size=bool(relaxed.saved_shapes))
        return EagerRunner(part_call, source.original.signature, possible_state(part, frozen.state))

    return replace(source, original=KerasOriginal(source.original, untouched_runner))


@contextmanager
def _batch_statistics_unfused(loaded: Loaded) -> Iterator[None]:
    """Have Keras 2 spell out a batch's mean and variance while it is traced. The original keeps the fused kernel."""
    names = with_batch_statistics(loaded.architecture)
    fused: list[Any] = [each for each in loaded.model._flatten_layers() if each.name in names]
    fused = [layer for layer in fused if getattr(layer, "fused", False)]
    for layer in fused:
        layer.fused = False
    yield
    for layer in fused:
        layer.fused = True


def _trace(
    model: Any, call: ModelCall, relaxed: RelaxedShapes, output_names: list[str], *, has_own_code: bool
) -> Traced:
    try:
        return trace(model, call, relaxed.inputs, output_names, has_own_code=has_own_code)
    except (ValueError, TypeError) as error:
        if not relaxed.saved_shapes:
            raise
        spec = next(spec for spec in relaxed.inputs if spec.name in relaxed.saved_shapes)
        why = f"Keras refuses other sizes ({gist(error, 200)})"
        raise cannot_become(spec.name, relaxed.saved_shapes[spec.name], spec.shape or [], why) from error
