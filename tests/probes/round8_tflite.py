"""TFLite models that are aimed at names and positions, with and without a signature."""

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

from tests.probes.probe import Upload, probe
from tests.probes.round1_tflite import SMALLER, calls, serving, spec, written
from tests.support import noise


def without_signatures(path, *output_names):
    """Make the file one that an early converter wrote, with these names on its outputs."""
    model = flatbuffer_utils.read_model(str(path))
    model.signatureDefs, main = [], model.subgraphs[0]
    for number, name in zip(main.outputs, output_names, strict=False):
        main.tensors[number].name = name.encode()
    flatbuffer_utils.write_model(model, str(path))
    return path


def by_position(path, *arrays):
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    for detail, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return list(arrays), [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


@probe
def a_repeated_name_beside_a_numbered_one(folder):
    """Two outputs are called `Identity`, and the third has the name that the second would get."""
    path = serving(folder, lambda x: [x + 1, x * 2, x - 3], spec("x", 1, 2))
    feed, results = by_position(without_signatures(path, "Identity", "Identity", "Identity_1"), noise(1, 2))
    return Upload(path, [(feed, results), (feed, {"Identity_1": results[2]})])


@probe
def positions_without_a_signature(folder):
    """A caller of the interpreter goes by position, which is in no order of the names."""
    inputs = (spec(name, 1, 2) for name in ("c", "a", "b"))
    path = without_signatures(serving(folder, lambda c, a, b: [a - b, b / 2 - c, c * a], *inputs))
    return Upload(path, [by_position(path, *(noise(1, 2, seed=seed) for seed in range(3)))])


@probe
def a_key_that_names_another_tensor(folder):
    """An output's key is the name of the other output's tensor."""
    path = serving(folder, lambda x: {"PartitionedCall:1": x + 1, "PartitionedCall:2": x * 3}, spec("x", None, 2))
    return Upload(path, calls(path, {"x": noise(2, 2)}))


@probe
def the_last_of_two_outputs_alone(folder):
    """`outputs` leaves an input without a use, and the signature declares it."""
    path = serving(folder, lambda a, b: {"first": a + 1, "second": b * 2}, spec("a", None, 2), spec("b", None, 2))
    ((feed, results),) = calls(path, {"a": noise(2, 2), "b": noise(3, 2, seed=1)})
    return Upload(path, [(feed, {"second": results["second"]})], {"outputs": "second"})


@probe
def two_signatures_with_crossed_keys(folder):
    """The same keys and shapes in both signatures, with opposite meanings."""
    inputs = spec("a", None, 40), spec("b", None, 40)
    forward = lambda a, b: {"p": a @ noise(40, 32), "q": -b}, *inputs
    backward = lambda a, b: {"p": -a, "q": b @ noise(40, 32)}, *inputs
    path = written(folder, {"backward": backward, "serving_default": forward}, **SMALLER)
    feed = {name: np.float32(noise(2, 40, seed=seed) > 0) for seed, name in enumerate("ab")}
    return Upload(path, calls(path, feed, key="serving_default"))


@probe
def a_picture_at_another_size(folder):
    """`inputs` changes a fixed size, under a stride and a mean over the picture."""

    def features(x):
        return {"y": tf.reduce_mean(tf.nn.conv2d(x, noise(3, 3, 2, 2), 2, "SAME"), [1, 2])}

    path = serving(folder, features, spec("x", 1, 8, 8, 2))
    feeds = ({"x": noise(1, *size, 2)} for size in ((8, 8), (5, 12), (1, 1)))
    return Upload(path, calls(path, *feeds), {"inputs": "x[1,height,width,2]"})
