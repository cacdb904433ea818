"""Keras models that are aimed at namesakes among operations, at frozen parts in other places, and at policies."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tests.probes.probe import Upload, probe
from tests.probes.round1_keras import PADDED_IDS, calls, trained, upload
from tests.support import noise


@probe
def operations_with_the_names_of_layers(folder):
    """In an .h5 file, the operations Softmax and Concatenate cannot be told from the layers. Their defaults differ."""
    x = keras.Input((3, 4))
    y = keras.ops.concatenate([keras.ops.softmax(x, axis=None), keras.ops.softmax(x, axis=1)], axis=1)
    return upload(keras.Model(x, y), folder / "model.h5", noise(1, 3, 4), noise(3, 3, 4))


@probe
def a_frozen_cell_in_a_stack(folder):
    """Stacked cells have weights of the same names and shapes."""
    cells = [tf_keras.layers.SimpleRNNCell(2) for _ in range(2)]
    model = trained(tf_keras.Sequential([tf_keras.Input((3, 2)), tf_keras.layers.RNN(cells, unroll=True)]))
    cells[0].trainable = False
    model.save_weights(folder / "weights.h5")
    cells[0].trainable = True
    (folder / "model.json").write_text(model.to_json())
    return Upload(folder, calls(model, noise(2, 3, 2)))


@probe
def layers_renamed_after_they_were_built(folder):
    """Weights keep the names that their layers had, so here the names mislead and the positions are right."""
    layers = tf_keras.layers
    base = tf_keras.Sequential([tf_keras.Input((3,)), *(layers.Dense(3, "tanh", name=f"fc_{n}") for n in (2, 1))])
    base.layers[0]._name, base.layers[1]._name = "fc_1", "fc_2"
    model = tf_keras.Sequential([tf_keras.Input((3,)), base])
    return upload(trained(model), folder / "model.h5", noise(2, 3))


@probe(refused="Keras cannot load")
def a_layer_shared_with_a_nested_model(folder):
    """An .h5 file holds a shared layer twice, once inside a nested model. Keras cannot load this file of its own."""
    shared, x, y = tf_keras.layers.Dense(3, "tanh"), tf_keras.Input((3,)), tf_keras.Input((3,))
    inner = tf_keras.Model(y, tf_keras.layers.Dense(3)(shared(y)))
    return upload(trained(tf_keras.Model(x, shared(inner(shared(x))))), folder / "model.h5", noise(2, 3))


@probe
def a_frozen_direction_in_a_nested_model(folder):
    """Keras 3's names for the two directions, one level down."""
    both = keras.layers.Bidirectional(keras.layers.SimpleRNN(2, unroll=True))
    model = trained(keras.Sequential([keras.Input((3, 2)), keras.Sequential([keras.Input((3, 2)), both])]))
    both.forward_layer.trainable = False
    return upload(model, folder / "model.h5", noise(2, 3, 2))


@probe
def a_checkpoint_with_learned_statistics(folder):
    """The chosen weights are a TensorFlow checkpoint, with a Normalization's statistics among them."""
    norm = tf_keras.layers.Normalization()
    model = tf_keras.Sequential([tf_keras.Input((3,)), norm, tf_keras.layers.Dense(2)])
    model.save(folder / "model.h5")
    norm.adapt(7 + 3 * noise(32, 3))
    model.save_weights(str(folder / "best"))
    return Upload(folder, calls(model, noise(3, 3)), {"weights": "best"})


@probe
def one_layer_in_half_precision(folder):
    """A float16 layer overflows on large readings, and the float32 head shows it."""
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((2,)), layers.Rescaling(300.0, dtype="mixed_float16"), layers.Activation("tanh")]
    )
    return upload(model, folder / "model.keras", np.float32([[1e-3, -2e-3], [500, -7e4]]), tolerance=1e-3)


@probe
def a_decoder_that_starts_from_given_states(folder):
    """States as inputs, in another order than the layer takes them, with a mask."""
    ids, h, c = tf_keras.Input((5,), dtype="int32"), tf_keras.Input((2,), name="h"), tf_keras.Input((2,), name="c")
    words = tf_keras.layers.Embedding(8, 3, mask_zero=True)(ids)
    results = tf_keras.layers.LSTM(2, return_state=True, unroll=True)(words, initial_state=[h, c])
    model = trained(tf_keras.Model([c, ids, h], results[::-1]))
    return upload(model, folder / "model.h5", [noise(4, 2), PADDED_IDS, noise(4, 2, seed=1)])


@probe
def a_triplet_model_with_a_loss_on_its_labels(folder):
    """An input that only `add_loss` uses."""
    x, label = tf_keras.Input((3,), name="x"), tf_keras.Input((2,), name="label")
    model = tf_keras.Model([x, label], tf_keras.layers.Dense(2)(x))
    model.add_loss(tf.reduce_mean(tf.abs(model.output - label)))
    return upload(model, folder / "model.h5", [noise(2, 3), noise(2, 2)])


@probe
def a_channels_first_flatten(folder):
    """Flatten with this setting moves the channels last first."""
    layers = keras.layers
    model = keras.Sequential([keras.Input((2, 2, 2)), layers.Flatten("channels_first"), layers.Dense(2)])
    return upload(model, folder / "model.h5", noise(2, 2, 2, 2))
