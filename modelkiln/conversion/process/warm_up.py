"""Work that every job would repeat, done before a job is waiting for it."""

import contextlib
import logging
import shutil
import warnings
from importlib import import_module
from pathlib import Path

import onnx

from modelkiln.contract.steps import Outcome, StepRequest, Workspace
from modelkiln.contract.versions import has_extra, library_versions
from modelkiln.conversion import pipeline

_ALWAYS = ("modelkiln.conversion.sources.onnx.source", "numpy.ma", "numpy.random", "onnx.reference.ops")
_TENSORFLOW = (
    "modelkiln.conversion.sources.tensorflow.saved_model",
    "modelkiln.conversion.sources.tensorflow.keras.source",
    "tf_keras.src.engine.sequential",
    "keras",
)
_HUGGINGFACE = (
    "modelkiln.conversion.sources.pytorch.huggingface.source",
    "transformers.models.bert.modeling_bert",  # With all that the architectures share.
    "transformers.models.auto.image_processing_auto",
    "sentence_transformers",
    "timm",
)


def import_libraries(*, with_tensorflow: bool, with_huggingface: bool) -> None:
    """Import what jobs need. Nothing may run a framework, whose thread pools a fork would lack."""
    with warnings.catch_warnings(action="ignore"):
        for module in (*_ALWAYS, *(_TENSORFLOW if with_tensorflow else ())):
            import_module(module)
        for module in _HUGGINGFACE if with_huggingface and has_extra("huggingface") else ():
            with contextlib.suppress(ImportError, RuntimeError):  # A job that needs it says what is wrong.
                import_module(module)
    library_versions()
    onnx.defs.has("Add")  # The first question registers every schema.
    if with_tensorflow:
        import_module("tf_keras.src.layers.serialization").populate_deserializable_objects()


def rehearse(scratch: Path) -> Outcome:
    """Convert a tiny model of our own, in the confined process. A first conversion takes half as long again."""
    workspace = Workspace(scratch / "rehearsal")
    workspace.create()
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            keras = import_module("tf_keras")
            layers = keras.layers
            features = [layers.Conv2D(2, 3, activation="relu"), layers.BatchNormalization(), layers.MaxPool2D()]
            head = [layers.Flatten(), layers.Dropout(0.1), layers.Dense(2, activation="softmax")]
            keras.Sequential([keras.Input((8, 8, 3)), *features, *head]).save(workspace.upload / "model.h5")
            outcome = pipeline.run(StepRequest(step="convert"), workspace)
            keras.backend.clear_session()  # Layers without a name are numbered from the start again.
            return Outcome(error=outcome.error)
    finally:
        logging.disable(logging.NOTSET)
        shutil.rmtree(workspace.root)
