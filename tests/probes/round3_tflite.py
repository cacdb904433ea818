"""TFLite models that are aimed at shared weights, variables and results of no fixed size."""

import numpy as np
import tensorflow as tf

from tests.probes.probe import Upload, probe
from tests.probes.round1_tflite import SMALLER, calls, serving, spec, written
from tests.support import noise


@probe
def eight_bit_weights_in_two_signatures(folder):
    """Hybrid layers in the second signature, with a table that both share."""
    table = noise(64, 32)
    embed = lambda ids: {"vectors": tf.gather(table, ids)}, spec("ids", None, dtype="int32")
    score = lambda x: {"scores": tf.matmul(x, table, transpose_b=True)}, spec("x", None, 32)
    path = written(folder, {"embed": embed, "score": score}, **SMALLER)
    return Upload(path, calls(path, {"x": np.float32(noise(3, 32) > 0)}, key="score"), {"signature": "score"})


@probe
def a_signature_that_another_trains(folder):
    """On-device training: the chosen signature reads a variable that the other writes."""
    module = tf.Module()
    module.kernel = tf.Variable(noise(3, 2))
    infer = lambda x: {"y": x @ module.kernel}, spec("x", None, 3)
    train = lambda step: {"kernel": module.kernel.assign(module.kernel - step)}, spec("step", 3, 2)
    path = written(folder, {"serving_default": infer, "train": train}, module)
    return Upload(path, calls(path, {"x": noise(2, 3)}, key="serving_default"))


@probe
def the_rows_above_a_high_threshold(folder):
    """A result whose size the file stores as 1, and which is empty on ordinary values."""
    path = serving(folder, lambda x: {"rows": tf.gather(x, tf.where(x[:, 0] > 700)[:, 0])}, spec("x", None, 2))
    return Upload(path, calls(path, *({"x": np.float32(x)} for x in ([[1, 2]], [[701, 1], [700, 2], [900, 3]]))))


@probe
def bytes_from_real_numbers(folder):
    """A picture is rounded, clipped and cast to uint8, with no quantisation."""
    path = serving(
        folder,
        lambda x: {"y": tf.cast(tf.clip_by_value(tf.round(x * 127.5 + 127.5), 0, 255), tf.uint8)},
        spec("x", 1, 6),
    )
    return Upload(path, calls(path, {"x": np.float32([[-2, -1, 0, 0.3, 1, 5]])}))
