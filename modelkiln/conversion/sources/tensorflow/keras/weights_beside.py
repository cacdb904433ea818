"""Compare the weights that were uploaded beside a whole Keras model with its own, and take those that are meant."""

import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import tensorflow as tf

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.report import Findings
from modelkiln.conversion.recognise.checkpoints import find_checkpoints
from modelkiln.conversion.recognise.found import Checkpoint, File, FoundModel, Kind
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.tensorflow.keras.architecture import layers_in, name_of
from modelkiln.conversion.sources.tensorflow.keras.files import KerasFiles, link_for_loading
from modelkiln.conversion.sources.tensorflow.keras.loading import LOAD_ERRORS, load_model, load_weights
from modelkiln.conversion.sources.tensorflow.keras.weight_order import in_the_models_order
from modelkiln.conversion.sources.weights_choice import Fit, choose_weights

_ADAPTED = {"Discretization", "IntegerLookup", "StringLookup", "TextVectorization"}


def with_chosen_weights(files: KerasFiles, keras: Any, found: FoundModel, context: Context) -> KerasFiles:
    if found.weights:  # An architecture has no weights of its own, so they were chosen with it.
        return files
    beside: list[File | Checkpoint] = [file for file in found.others if file.kind is Kind.KERAS_WEIGHTS]
    # Those called "variables" belong to a SavedModel.
    beside += [each for each in find_checkpoints(found.others) if PurePosixPath(each.prefix).name != "variables"]

    @cache
    def spare_model() -> tuple[Any, list[Any]]:
        model = load_model(files, keras, found, replace(context, findings=Findings())).model
        return model, model.get_weights()

    def in_order(weights: File | Checkpoint) -> tuple[Path, list[Edit]]:
        return in_the_models_order(_path_of(weights, context.scratch), spare_model()[0], context.scratch)

    def fit_of(weights: File | Checkpoint) -> Fit:
        model, own = spare_model()
        try:
            load_weights(model, in_order(weights)[0])
        except (*LOAD_ERRORS, AssertionError, ModelkilnError, tf.errors.OpError):
            return Fit.UNFIT
        return Fit.SAME if all(map(np.array_equal, own, model.get_weights())) else Fit.OTHER

    if (chosen := choose_weights(found.main, beside, fit_of, context)) is None:
        return files
    found.also_read.extend([chosen] if isinstance(chosen, File) else chosen.parts.values())
    path, edits = in_order(chosen)
    context.findings.record(*edits, *_about_vocabularies(files, chosen.name))
    return files.with_weights(path)


def _about_vocabularies(files: KerasFiles, chosen: str) -> list[Edit]:
    """Warn of what was learned and is no weight, so that loading other weights may leave it as it was."""
    names = [name_of(layer) for layer in layers_in(files.architecture) if layer["class_name"] in _ADAPTED]
    summary = (
        f"The vocabulary or boundaries of {listed(names)} may be those of {files.main.name}, and not those that "
        f"{chosen} was trained with. If they were adapted again, save the trained model as one .keras file."
    )
    return [Edit.assumed("weights_choice", summary, "Keras does not load them as weights.", names)] if names else []


def _path_of(weights: File | Checkpoint, scratch: Path) -> Path:
    if isinstance(weights, File):
        return link_for_loading(weights, scratch)
    prefix = Path(tempfile.mkdtemp(dir=scratch), "checkpoint")
    for ending, part in weights.parts.items():
        Path(f"{prefix}{ending}").symlink_to(part.path.resolve())
    return prefix
