"""Work that every job would repeat, done before a job is waiting for it."""

import sys
import warnings
from importlib import import_module

import onnx

from modelkiln.contract.versions import library_versions

_ALWAYS = ("modelkiln.conversion.sources.onnx.source", "numpy.ma", "numpy.random", "onnx.reference.ops")
_TENSORFLOW = (
    "modelkiln.conversion.sources.tensorflow.saved_model",
    "modelkiln.conversion.sources.tensorflow.keras.source",
    "tf_keras.src.engine.sequential",
    "keras",
)


def import_libraries(*, with_tensorflow: bool) -> None:
    """Nothing here may run TensorFlow or ONNX Runtime: their thread pools would be missing from a fork."""
    with warnings.catch_warnings(action="ignore"):
        for module in (*_ALWAYS, *(_TENSORFLOW if with_tensorflow else ())):
            import_module(module)
    library_versions()
    onnx.defs.has("Add")  # The first question registers every schema.
    if with_tensorflow:
        import_module("tf_keras.src.layers.serialization").populate_deserializable_objects()


def start_runtimes() -> None:
    """In the confined process, while it waits for its request."""
    if tf := sys.modules.get("tensorflow"):
        image, kernel = tf.ones([1, 4, 4, 1]), tf.Variable(tf.random.stateless_uniform([1, 1, 1, 1], [0, 0]))
        convolve = tf.function(lambda x: tf.nn.conv2d(x, kernel, 1, "SAME"), autograph=False)
        convolve.get_concrete_function(tf.nn.conv2d(image, kernel, 1, "SAME"))
