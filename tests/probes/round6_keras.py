"""Keras models that are aimed at weights from other builds and releases, and at what a loaded layer may forget."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tests.probes.probe import Upload, probe
from tests.probes.round1_keras import PADDED_IDS, calls, trained, upload
from tests.support import noise


def _two_towers(module, step):
    a, b = module.Input((3,), name="a"), module.Input((3,), name="b")
    towers = [module.Sequential([module.Input((3,)), module.layers.Dense(2, "tanh")])(x) for x in (a, b)]
    return module.Model([a, b], module.layers.Maximum()(towers[::step]))


@probe(warned="another order")
def swapped_unnamed_towers_in_keras_3(folder):
    """Nested models of a second build, merged the other way round, beside a whole model."""
    _two_towers(keras, 1).save(folder / "model.keras")
    (model := trained(_two_towers(keras, -1))).save_weights(folder / "best.weights.h5")
    return Upload(folder, calls(model, [noise(2, 3), noise(2, 3, seed=1)]), {"weights": "best.weights.h5"})


@probe
def weights_of_an_ordinary_second_build(folder):
    """Only the numbers in the names differ, and they pass from one digit to two."""

    def build():
        return tf_keras.Sequential([tf_keras.Input((3,)), *(tf_keras.layers.Dense(3, "tanh") for _ in range(7))])

    tf_keras.backend.clear_session()
    (folder / "model.json").write_text(build().to_json())
    (model := trained(build())).save_weights(folder / "weights.h5")
    return Upload(folder, calls(model, noise(2, 3)))


@probe(refused="input shape")
def weights_from_keras_2_for_a_keras_3_architecture(folder):
    """A frozen backbone's old weights file, beside the architecture that was ported."""

    def build(module):
        parts = [module.layers.BatchNormalization(name=name) for name in ("first", "second")]
        return module.Sequential([module.Input((3,)), module.Sequential([module.Input((3,)), *parts], name="base")])

    (folder / "model.json").write_text(build(keras).to_json())
    (old := trained(build(tf_keras))).trainable = False
    old.save_weights(folder / "weights.h5")
    return Upload(folder, calls(old, noise(2, 3)))


@probe(warned="vocabulary")
def weights_that_differ_only_in_a_vocabulary(folder):
    """A checkpoint beside the model has the same variables, and a lookup that was adapted again."""
    (lookup := tf_keras.layers.IntegerLookup(max_tokens=3)).adapt([5, 5, 9])
    model = tf_keras.Sequential([tf_keras.Input((1,), dtype="int64"), lookup, tf_keras.layers.Embedding(3, 2)])
    model.save(folder / "model.keras")
    lookup.adapt([9, 9, 5])
    model.save_weights(str(folder / "later"))
    return Upload(folder, calls(model, np.int64([[5], [9], [1]])), {"weights": "later"})


@probe
def spectral_normalisation_after_training(folder):
    """A wrapper that changes its layer's kernel on each call in training, and keeps a vector of its own."""
    layers = keras.layers
    model = keras.Sequential([keras.Input((3,)), layers.SpectralNormalization(layers.Dense(3))])
    trained(model)(noise(2, 3), training=True)
    return upload(model, folder / "model.h5", noise(2, 3))


@probe
def renormalised_batches(folder):
    """Batch renormalisation and virtual batches, whose further weights play no part in inference."""
    layers = tf_keras.layers
    parts = [layers.BatchNormalization(renorm=True), layers.BatchNormalization(axis=1, center=False)]
    return upload(trained(tf_keras.Sequential([tf_keras.Input((3, 3)), *parts])), folder / "model.h5", noise(2, 3, 3))


@probe
def an_adapter_in_the_chosen_weights(folder):
    """LoRA was added after the model was saved, and Keras merges it into the weights file."""
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    model.save(folder / "model.keras")
    model.layers[0].enable_lora(2, lora_alpha=8)
    trained(model).save_weights(folder / "tuned.weights.h5")
    return Upload(folder, calls(model, noise(3, 4)), {"weights": "tuned.weights.h5"})


@probe
def a_masked_softmax(folder):
    """A mask that is given as an argument, with a row that is all padding."""
    scores, ids = tf_keras.Input((5,)), tf_keras.Input((5,), dtype="int32")
    model = tf_keras.Model([scores, ids], tf_keras.layers.Softmax()(scores, mask=tf.not_equal(ids, 0)))
    return upload(model, folder / "model.h5", [noise(4, 5), PADDED_IDS])


@probe
def a_lambda_on_a_list(folder):
    """`x + x` on a list of tensors would join the lists, and `x * 2` would repeat it."""
    a, b = tf_keras.Input((3,)), tf_keras.Input((3,))
    twice = tf_keras.layers.Lambda(lambda x: x * 2)([a, b])
    model = tf_keras.Model([a, b], tf_keras.layers.Concatenate()(twice))
    return upload(model, folder / "model.h5", [noise(2, 3), noise(2, 3, seed=1)])


@probe
def a_lambda_with_a_policy(folder):
    """A float64 Lambda takes a large offset off before the model narrows its values."""
    x = keras.Input((2,), dtype="float64")
    model = keras.Model(x, keras.layers.Dense(2)(keras.layers.Lambda(lambda t: t - 1.7e9, dtype="float64")(x)))
    return upload(model, folder / "model.keras", 1.7e9 + np.array([[1.0, 2], [30, -7]]))


@probe
def a_popped_classifier(folder):
    """The last layer was taken off, and another was added under its name."""
    layers = keras.layers
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, "relu"), layers.Dense(4, "softmax", name="head")])
    model.pop()
    model.add(layers.Dense(4, name="head"))
    return upload(trained(model), folder / "model.h5", noise(2, 3))
