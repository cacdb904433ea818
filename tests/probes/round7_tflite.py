"""TFLite models that are aimed at names and at free sizes of quantised models."""

import numpy as np
import tensorflow as tf

from tests.probes.probe import Upload, probe
from tests.probes.round1_tflite import SMALLER, calls, serving, spec
from tests.support import noise


@probe
def a_state_with_one_key_on_both_sides(folder):
    """ONNX cannot give an input and an output one name, and the name that we would choose is taken."""

    def step(x, state):
        return {"state": tf.tanh(x + state), "state_output": x - state}

    path = serving(folder, step, spec("x", None, 2), spec("state", None, 2))
    ((feed, results),) = calls(path, {"x": noise(2, 2), "state": noise(2, 2, seed=1)})
    return Upload(path, [(feed, {"state_output": results["state_output"]})])


@probe
def a_quantised_mean_over_any_length(folder):
    """The divisor of a mean over a length that the file stores as 1."""
    settings = {"representative_dataset": lambda: [{"x": noise(4, 1, 3)}], **SMALLER}
    path = serving(folder, lambda x: {"y": tf.reduce_mean(x, 1)}, spec("x", None, None, 3), **settings)
    feeds = ({"x": np.abs(noise(2, length, 3))} for length in (1, 7, 500))
    return Upload(path, calls(path, *feeds), tolerance=0.02)
