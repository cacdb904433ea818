"""Work that every job would repeat, done before a job is waiting for it."""

import sys
import warnings
from importlib import import_module

_ALWAYS = ("modelkiln.conversion.sources.onnx.source", "onnx.reference.ops")
_TENSORFLOW = (
    "modelkiln.conversion.sources.tensorflow.saved_model",
    "modelkiln.conversion.sources.tensorflow.keras.source",
    "tf_keras",
    "keras",
)


def import_libraries(*, with_tensorflow: bool) -> None:
    """Nothing here may run TensorFlow: its thread pools would be missing from a fork."""
    with warnings.catch_warnings(action="ignore"):
        for module in (*_ALWAYS, *(_TENSORFLOW if with_tensorflow else ())):
            import_module(module)


def start_runtimes() -> None:
    """In the confined process, while it waits for its request."""
    if tf := sys.modules.get("tensorflow"):
        tf.function(lambda x: x + 1, autograph=False).get_concrete_function(tf.constant(1.0) + 1)
