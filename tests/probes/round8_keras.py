"""Keras models that are aimed at names that collide and at options that follow an order."""

import keras
import numpy as np
import tf_keras

from tests.probes.probe import Upload, probe
from tests.probes.round1_keras import trained, upload
from tests.support import noise


@probe
def layers_named_like_our_placeholders(folder):
    """The inputs are called input_1 and input_0, which tracing calls input_0 and input_1."""
    a, b = keras.Input((2,), name="input_1"), keras.Input((2,), name="input_0")
    model = keras.Model([a, b], keras.layers.Subtract(name="Identity")([a, b]))
    model.save(folder / "model.keras")
    feed = {"input_1": noise(2, 2), "input_0": noise(2, 2, seed=1)}
    return Upload(folder / "model.keras", [(feed, {"Identity": model.predict_on_batch(list(feed.values()))})])


@probe(warned="further result")
def a_shared_head_beside_a_numbered_one(folder):
    """`head` makes two outputs, and the layer `head_1` the third."""
    head, a, b = keras.layers.Dense(2, name="head"), keras.Input((3,)), keras.Input((3,))
    model = trained(keras.Model([a, b], [head(a), head(b), keras.layers.Dense(2, name="head_1")(b)]))
    model.save(folder / "model.keras")
    feed = [noise(2, 3), noise(2, 3, seed=1)]
    return Upload(folder / "model.keras", [(feed, {"head_1": model.predict_on_batch(feed)[2]})])


@probe
def twelve_outputs_under_keys(folder):
    """Keras sorts a dictionary's keys as text, and each key is its layer's name."""
    x = keras.Input((2,))
    model = trained(keras.Model(x, {f"step_{n}": keras.layers.Dense(1, name=f"step_{n}")(x) for n in range(12)}))
    model.save(folder / "model.h5")
    return Upload(folder / "model.h5", [([noise(2, 2)], model.predict_on_batch(noise(2, 2)))])


@probe(warned="dictionary")
def crossed_keys_within_a_list(folder):
    """A dictionary of outputs one level down, whose keys are the names of each other's layers."""
    x = tf_keras.Input((3,))
    low, high, rest = (tf_keras.layers.Dense(1, name=name)(x) for name in ("low", "high", "rest"))
    (model := tf_keras.Model(x, [rest, {"low": high, "high": low}])).save(folder / "model.h5")
    return Upload(folder / "model.h5", [([noise(2, 3)], model.predict_on_batch(noise(2, 3))[1])])


@probe
def a_cut_beside_an_input_that_stays(folder):
    """One branch is cut, and the other keeps its input."""
    layers, a, b = tf_keras.layers, tf_keras.Input((3,), name="a"), tf_keras.Input((2,), name="b")
    joined = layers.Subtract()([b, layers.Dense(2, name="features")(a)])
    tf_keras.Model([a, b], joined).save(folder / "model.h5")
    feed = {"features": noise(2, 2), "b": noise(2, 2, seed=1)}
    return Upload(folder / "model.h5", [(feed, [feed["b"] - feed["features"]])], {"inputs": "features"})


@probe
def an_input_with_a_batch_of_its_own(folder):
    """A table of five rows beside a free batch, which is no batch."""
    x, table = keras.Input((3,)), keras.Input(batch_shape=(5, 3))
    model = keras.Model([x, table], keras.ops.matmul(x, keras.ops.transpose(table)))
    model.save(folder / "model.keras")
    feeds = [[noise(rows, 3), noise(5, 3, seed=1)] for rows in (1, 5, 7)]
    return Upload(folder / "model.keras", [(feed, [np.asarray(model(feed))]) for feed in feeds])


@probe
def a_number_for_each_example(folder):
    """An input without a feature axis, which Keras 2 would reshape to fit."""
    x, weight = tf_keras.Input((3,)), tf_keras.Input(())
    model = tf_keras.Model([x, weight], tf_keras.layers.Multiply()([x, weight]))
    return upload(model, folder / "model.h5", [noise(3, 3), noise(3)], [noise(1, 3), noise(1)])
