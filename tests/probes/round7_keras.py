"""Keras models that are aimed at learned state that is no weight, at cuts and at names."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tests.probes.probe import Upload, probe
from tests.probes.round1_keras import PADDED_IDS, calls, trained, upload
from tests.support import noise


@probe(warned="boundaries")
def boundaries_that_were_adapted_again(folder):
    """Keras 3 keeps boundaries in the architecture, so newer weights come without them."""
    (buckets := keras.layers.Discretization(num_bins=3)).adapt(noise(90))
    model = keras.Sequential([keras.Input((2,)), buckets, keras.layers.Embedding(3, 2)])
    model.save(folder / "model.keras")
    buckets.adapt(1 + noise(90))
    trained(model).save_weights(folder / "best.weights.h5")
    return Upload(folder, calls(model, noise(9, 2)), {"weights": "best.weights.h5"})


@probe(refused="vocabulary")
def an_architecture_from_before_its_vocabulary(folder):
    """The lookup was adapted after the architecture was written, and its weights file holds no vocabulary."""
    lookup = keras.layers.IntegerLookup(max_tokens=3)
    model = keras.Sequential([keras.Input((1,), dtype="int64"), lookup, keras.layers.Embedding(3, 2)])
    (folder / "model.json").write_text(model.to_json())
    lookup.adapt(np.array([9, 9, 5]))
    model.save_weights(folder / "model.weights.h5")
    return Upload(folder, calls(model, np.int64([[5], [9], [1]])))


@probe
def two_nested_vocabularies_in_an_archive(folder):
    """Assets of two lookups of one class, one of them a level down and with a mask token."""
    users, items = keras.layers.IntegerLookup(), keras.layers.IntegerLookup(mask_token=0)
    users.adapt(np.array([7, 7, 3]))
    items.adapt(np.array([3, 3, 7]))
    x = keras.Input((1,), dtype="int64")
    model = keras.Model(x, [users(x), keras.Sequential([keras.Input((1,), dtype="int64"), items])(x)])
    return upload(model, folder / "model.keras", np.int64([[0], [3], [7], [2**40]]))


@probe
def learned_boundaries_in_a_nested_model(folder):
    """Discretization one level down in Keras 3's .h5 file."""
    (buckets := keras.layers.Discretization(num_bins=4)).adapt(noise(90))
    model = keras.Sequential([keras.Input((2,)), keras.Sequential([keras.Input((2,)), buckets])])
    return upload(model, folder / "model.h5", noise(9, 2))


@probe
def learned_statistics_inside_a_wrapper(folder):
    """A Normalization that is held by a wrapper, and by no model."""
    (norm := keras.layers.Normalization()).adapt(40 + 9 * noise(64, 3))
    model = keras.Sequential([keras.Input((2, 3)), keras.layers.TimeDistributed(norm)])
    return upload(model, folder / "model.h5", 40 + 9 * noise(3, 2, 3))


@probe
def statistics_of_a_constant_column(folder):
    """A variance of zero, by which the layer must not divide."""
    rows = noise(16, 2) * np.float32([1, 0]) + 5
    (norm := tf_keras.layers.Normalization()).adapt(rows)
    model = tf_keras.Sequential([tf_keras.Input((2,)), norm])
    return upload(model, folder / "model.keras", rows[:3], rows[:1] + 1)


@probe
def a_cut_at_a_nested_model(folder):
    """A nested model has a result inside itself and another in the model that calls it."""
    layers = tf_keras.layers
    base = tf_keras.Sequential([tf_keras.Input((3,)), layers.Dense(3, "tanh")], name="base")
    model = trained(tf_keras.Sequential([tf_keras.Input((3,)), layers.Rescaling(3.0, 1.0), base, layers.Dense(2)]))
    model.save(folder / "model.h5")
    return Upload(folder / "model.h5", [([noise(2, 3)], {"base": base(3 * noise(2, 3) + 1)})], {"outputs": "base"})


@probe(warned="further result")
def a_layer_named_like_a_state(folder):
    """`outputs` names a hidden layer whose name a recurrent layer's state has been given."""
    layers, x = tf_keras.layers, tf_keras.Input((3, 2))
    steps, state = layers.SimpleRNN(2, return_sequences=True, return_state=True, unroll=True, name="rnn")(x)
    hidden = layers.SimpleRNN(2, unroll=True, name="rnn_1")(steps)
    tf_keras.Model(x, [steps, state, layers.Dense(1)(hidden)]).save(folder / "model.h5")
    return Upload(folder / "model.h5", calls(tf_keras.Model(x, hidden), noise(2, 3, 2)), {"outputs": "rnn_1"})


@probe
def a_masked_output_at_a_cut(folder):
    """Cutting after a masked layer keeps the mask's effect on it."""
    ids = keras.Input((5,), dtype="int32")
    pooled = keras.layers.GlobalAveragePooling1D(name="pooled")(keras.layers.Embedding(8, 3, mask_zero=True)(ids))
    trained(keras.Model(ids, keras.layers.Dense(1)(pooled))).save(folder / "model.keras")
    return Upload(folder / "model.keras", calls(keras.Model(ids, pooled), PADDED_IDS[:3]), {"outputs": "pooled"})


@probe
def a_dictionary_of_inputs_in_keras_2(folder):
    """Keys that equal the layers' names, in another order than they were made, and a list among the outputs."""
    inputs = {name: tf_keras.Input((2,), name=name) for name in ("zip", "age", "Income")}
    joined = tf_keras.layers.Concatenate()(list(inputs.values()))
    model = trained(tf_keras.Model(inputs, [tf_keras.layers.Dense(2)(joined)]))
    model.save(folder / "model.h5")
    feed = {name: noise(2, 2, seed=seed) for seed, name in enumerate(inputs)}
    return Upload(folder / "model.h5", [(feed, tf.nest.flatten(model.predict_on_batch(feed)))])
