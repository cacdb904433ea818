"""Load a Keras model from its files, with the edits that it needs."""

import copy
import tempfile
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.tensorflow.keras import compatibility, doubts, namesakes, stand_ins
from modelkiln.conversion.sources.tensorflow.keras.architecture import Config, layers_in
from modelkiln.conversion.sources.tensorflow.keras.files import KerasFiles, Writer, as_h5_config
from modelkiln.conversion.sources.tensorflow.keras.safety import refuse_unsafe_layers
from modelkiln.conversion.sources.tensorflow.keras.weight_order import in_the_models_order
from modelkiln.conversion.sources.tensorflow.keras.wired_training import settle_training

LOAD_ERRORS = (ValueError, TypeError, KeyError, IndexError, AttributeError, OSError, NotImplementedError)


@dataclass(frozen=True)
class Loaded:
    """A Keras model, and the edited architecture that it was built from."""

    model: Any
    architecture: Config


def load_in_order(files: KerasFiles, keras: Any, found: FoundModel, context: Context) -> tuple[KerasFiles, Loaded]:
    """Load the model, from a reordered copy of its weights if their names show that Keras would misplace them."""
    failure = None
    try:
        loaded = load_model(files, keras, found, context)
    except ModelkilnError as error:
        if error.failure.code != "corrupt_model":
            raise
        failure = error  # Misplaced weights may be of the wrong shapes.
        try:
            loaded = load_model(files, keras, found, context, with_weights=False)
        except ModelkilnError:
            raise error from None
    weights, edits = in_the_models_order(files.weights, loaded.model, context.scratch)
    context.findings.record(*edits)
    if weights != files.weights:
        files = replace(files, weights=weights)
        return files, load_model(files, keras, found, context)
    if failure:
        raise failure
    return files, loaded


def load_model(
    files: KerasFiles, keras: Any, found: FoundModel, context: Context, *, with_weights: bool = True
) -> Loaded:
    """The model with its weights as they were saved. `compatibility.adjust_loaded` has yet to be applied."""
    own, writer = files.own_objects or {}, files.writer
    supplied = {**stand_ins.custom_objects(keras), **own}
    try:
        architecture = for_inference(files.architecture, writer, keras, supplied, context)
        namesakes.refuse_namesakes(
            each for each in namesakes.find_namesakes(files, keras) if each[0]["class_name"] not in own
        )
        if not with_weights:
            return Loaded(keras.models.model_from_json(as_h5_config(architecture, writer), supplied), architecture)
        with tempfile.TemporaryDirectory(dir=context.scratch) as folder:
            model = _load(files.write_with(architecture, Path(folder)), architecture, keras, supplied, context)
        namesakes.refuse_lacking_settings(model, files, keras)
        if files.other_weights:
            load_weights(model, files.other_weights)
    except LOAD_ERRORS as error:
        names = " with ".join(file.name for file in found.files)
        hint = (
            "If the architecture and the weights are separate files, check that they belong together. Otherwise load "
            "the model with the Keras that saved it, export a SavedModel, and upload that."
        )
        raise ModelkilnError("corrupt_model", f"Keras cannot load {names}: {gist(error)}", hint) from error
    apply_statistics(model, keras)
    return Loaded(model, architecture)


def for_inference(saved: Config, writer: Writer, keras: Any, supplied: Collection[str], context: Context) -> Config:
    """A copy of the architecture that today's Keras can load safely, and that computes what its writer's did."""
    architecture, findings = copy.deepcopy(saved), context.findings
    findings.record(*doubts.assumptions(architecture, writer))
    findings.record(*settle_training(architecture, writer, context.options.inference_mode))
    compatibility.make_compatible(architecture, writer, findings)
    findings.operators = dict(Counter(layer["class_name"] for layer in layers_in(architecture)).most_common())
    refuse_unsafe_layers(architecture, keras, supplied, may_run_code=bool(context.options.code))
    return architecture


def apply_statistics(model: Any, keras: Any) -> None:
    """Make adapted layers use the statistics that were loaded.

    Keras 3's .h5 loader misses a nested `Normalization`, and Keras 2 never works out a `Discretization`'s boundaries.
    """
    for layer in model._flatten_layers():
        has_a_summary = isinstance(layer, keras.layers.Discretization) and any(w.size for w in layer.get_weights())
        if has_a_summary or isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def load_weights(model: Any, path: Path) -> None:
    """Load every weight from an HDF5 file or a checkpoint, or raise."""
    if status := model.load_weights(str(path)):  # Only a checkpoint has one, and it may lack weights in silence.
        status.expect_partial().assert_existing_objects_matched()


def _load(path: Path, architecture: Config, keras: Any, supplied: dict[str, Any], context: Context) -> Any:
    try:
        return keras.models.load_model(path, supplied, compile=False, safe_mode=not context.options.code)
    except (TypeError, ValueError) as error:
        namesakes.refuse_unknown_settings(architecture, keras, str(error))
        raise
