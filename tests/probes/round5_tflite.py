"""TFLite models that are aimed at hybrid layers in loops and at quantised resizing."""

import numpy as np
import tensorflow as tf

from tests.probes.probe import Upload, probe
from tests.probes.round1_tflite import SMALLER, calls, serving, spec, written
from tests.support import noise


@probe
def eight_bit_weights_in_a_branch_of_the_last_signature(folder):
    """The file and the exporter's copy number this hybrid layer's subgraph differently."""

    def gated(seed):
        return lambda x, on: {"y": tf.cond(on, lambda: x @ noise(40, 40, seed=seed), lambda: -x)}

    inputs = spec("x", None, 40), spec("on", dtype="bool")
    path = written(folder, {key: (gated(seed), *inputs) for seed, key in enumerate("ab")}, **SMALLER)
    feeds = ({"x": np.float32(noise(3, 40) > 0), "on": np.array(on)} for on in (True, False))
    return Upload(path, calls(path, *feeds, key="b"), {"signature": "b"})


@probe
def quantised_nearest_resizing_of_any_size(folder):
    """A quantised model's wide tolerance must not hide a pixel that is taken from the wrong place."""
    path = serving(
        folder,
        lambda x: {"y": tf.image.resize(x, (7, 10), "nearest")},
        spec("x", 1, None, None, 1),
        representative_dataset=lambda: [{"x": noise(1, 8, 8, 1)}],
        **SMALLER,
    )
    sizes = ((1, 1), (14, 4), (2, 20), (21, 6), (42, 100))
    return Upload(path, calls(path, *({"x": noise(1, *size, 1)} for size in sizes)))
