"""TFLite models that are aimed at subgraphs, and at what a quantised model's tolerance may hide."""

import numpy as np
import tensorflow as tf

from tests.probes.probe import Upload, probe
from tests.probes.round1_tflite import SMALLER, calls, serving, spec, written
from tests.support import noise


@probe
def a_branch_in_a_loop_of_the_last_signature(folder):
    """Subgraphs that call subgraphs, after those of another signature."""

    def collatz(factor):
        def step(count, n):
            return count + 1, tf.cond(n % 2 == 0, lambda: n // 2, lambda: factor * n + 1)

        return lambda n: {"steps": tf.while_loop(lambda count, n: (n > 1) & (count < 50), step, (0, n))[0]}

    path = written(folder, {key: (collatz(k), spec("n", dtype="int32")) for key, k in (("a", 5), ("b", 3))})
    return Upload(path, calls(path, *({"n": np.array(n, np.int32)} for n in (1, 6, 97)), key="b"), {"signature": "b"})


@probe
def a_float_branch_beside_a_quantised_one(folder):
    """One fake-quantised branch widens the tolerance of a branch with exact arithmetic on large integers."""

    def both(x, seconds):
        rough = tf.quantization.fake_quant_with_min_max_args(x, -2, 2)
        return {"rough": rough, "hour": tf.cast(seconds // 3600 % 24, tf.float32)}

    path = serving(folder, both, spec("x", None, 3), spec("seconds", None, dtype="int32"))
    return Upload(path, calls(path, {"x": noise(3, 3), "seconds": np.int32([-1, 1_700_002_799, 2**31 - 1])}))


@probe
def int8_ends_with_scales_far_apart(folder):
    """Two quantised inputs whose steps differ ten-thousandfold, at the limits of their type."""
    path = serving(
        folder,
        lambda big, small: {"sum": big + small, "product": big * small},
        spec("big", None, 4),
        spec("small", None, 4),
        representative_dataset=lambda: [{"big": 100 * noise(64, 4), "small": np.abs(noise(64, 4, seed=1)) / 100}],
        inference_input_type=tf.int8,
        **SMALLER,
    )
    limits = np.int8([[-128, 127, 0, 1], [127, 127, -128, -128]])
    return Upload(path, calls(path, {"big": limits, "small": limits[::-1].copy()}))


@probe(warned="rounds activations")
def eight_bit_weights_on_raw_features(folder):
    """The file rounds a feature near 0.01 away beside one near 10,000, and a float model does not."""
    scales = np.float32([1e4, *[0.01] * 39])
    kernel = noise(40, 32)
    kernel[0] = 0
    path = serving(folder, lambda x: {"y": x @ kernel}, spec("x", None, 40), **SMALLER)
    rows = noise(40, 40) * scales
    return Upload(path, calls(path, {"x": rows}), samples={"x": rows}, tolerance=5e-3)


@probe
def a_dense_layer_on_any_length(folder):
    """Reshapes round a dense layer, with the batch fixed at 1 and the length free."""

    def tag(x):
        return {"y": tf.cumsum(tf.nn.softmax(tf.tensordot(x, noise(3, 4), 1)), 1, reverse=True)[:, ::2]}

    path = serving(folder, tag, spec("x", 1, None, 3))
    return Upload(path, calls(path, *({"x": noise(1, length, 3)} for length in (1, 2, 301))))
