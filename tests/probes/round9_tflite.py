"""TFLite models that are aimed at quantised ends together with options, and at half-precision tables."""

import numpy as np
import tensorflow as tf

from tests.probes.probe import Upload, probe
from tests.probes.round1_tflite import SMALLER, calls, row_by_row, serving, spec
from tests.support import noise


@probe
def a_quantised_picture_at_batch_one_for_a_batch(folder):
    """uint8 ends with a zero point, and a batch of 1 that is written into a reshape."""
    path = serving(
        folder,
        lambda x: {"y": tf.reshape(tf.nn.max_pool2d(x, 2, 2, "VALID"), [1, 8])},
        spec("x", 1, 4, 4, 2),
        representative_dataset=lambda: [{"x": noise(1, 4, 4, 2)}],
        inference_input_type=tf.uint8,
        inference_output_type=tf.uint8,
        **SMALLER,
    )
    pictures = np.random.default_rng(0).integers(0, 256, (11, 4, 4, 2), np.uint8)
    return Upload(path, [row_by_row(path, "x", pictures)], {"dynamic_batch": True})


@probe
def half_precision_positions_cut_to_the_length(folder):
    """A table in float16 that is sliced by the input's length, up to its last row."""

    def encode(x):
        return {"y": x + tf.constant(noise(1, 300, 4))[:, : tf.shape(x)[1]]}

    path = serving(folder, encode, spec("x", None, None, 4), supported_types=[tf.float16], **SMALLER)
    return Upload(path, calls(path, *({"x": noise(2, length, 4)} for length in (1, 300))))
