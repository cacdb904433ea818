"""TFLite models that are aimed at quantised padding and pooling, and at ranking with ties."""

import numpy as np
import tensorflow as tf

from tests.probes.probe import Upload, probe
from tests.probes.round1_tflite import SMALLER, calls, serving, spec
from tests.support import noise


@probe
def quantised_pooling_of_negative_values(folder):
    """Zero is the top of this range, so padding with the wrong zero would win every maximum."""

    def pool(x):
        return {"y": tf.nn.max_pool2d(x, 3, 2, "SAME"), "padded": tf.pad(x, [[0, 0], [1, 0], [0, 2], [0, 0]])}

    settings = {"representative_dataset": lambda: [{"x": -1 - np.abs(noise(1, 8, 8, 1))}], **SMALLER}
    path = serving(folder, pool, spec("x", 1, None, None, 1), **settings)
    return Upload(path, calls(path, *({"x": -1 - np.abs(noise(1, *size, 1))} for size in ((1, 2), (6, 5)))))


@probe
def the_best_classes_of_quantised_scores(folder):
    """Scores that saturate tie, and their order has to be LiteRT's."""
    settings = {"representative_dataset": lambda: [{"x": noise(8, 9) / 4}], **SMALLER}
    path = serving(folder, lambda x: {"classes": tf.math.top_k(x, 3).indices}, spec("x", None, 9), **settings)
    return Upload(path, calls(path, {"x": 5 * noise(6, 9)}, {"x": np.zeros((1, 9), np.float32)}))
