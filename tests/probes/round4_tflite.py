"""TFLite models that are aimed at quantised comparisons and at first axes that are no batch."""

import numpy as np
import tensorflow as tf

from tests.probes.probe import Upload, probe
from tests.probes.round1_tflite import SMALLER, calls, serving, spec
from tests.support import noise


@probe
def a_threshold_on_quantised_values(folder):
    """Every value of an int8 input, against a constant that has a scale of its own."""
    path = serving(
        folder,
        lambda x: {"alarm": x > 0.7, "level": tf.maximum(x, 0.7)},
        spec("x", None, 4),
        representative_dataset=lambda: [{"x": noise(64, 4)}],
        inference_input_type=tf.int8,
        **SMALLER,
    )
    return Upload(path, calls(path, {"x": np.arange(-128, 128, dtype=np.int8).reshape(64, 4)}))


@probe
def queries_against_a_gallery(folder):
    """Two free first axes, which the file stores as 1 and which need not be equal."""

    def nearest(queries, gallery):
        return {"index": tf.argmax(tf.matmul(queries, gallery, transpose_b=True), 1)}

    path = serving(folder, nearest, spec("queries", None, 3), spec("gallery", None, 3))
    return Upload(path, calls(path, {"queries": noise(2, 3), "gallery": noise(9, 3, seed=1)}))


@probe
def a_squeeze_of_every_unit_axis(folder):
    """At batch 1 the result has no batch, and the file's shapes say so."""
    path = serving(folder, lambda x: {"y": tf.squeeze(tf.nn.softmax(x @ noise(3, 4)))}, spec("x", 1, 3))
    return Upload(path, calls(path, {"x": noise(1, 3)}))
