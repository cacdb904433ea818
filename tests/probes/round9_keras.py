"""Keras models that mix what earlier rounds tried apart: nesting, freezing, wiring, masks, keys and policies."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tests.probes.probe import Upload, probe
from tests.probes.round1_keras import PADDED_IDS, calls, trained, upload
from tests.support import noise


@probe
def a_nested_model_with_crossed_keys(folder):
    """The keys of an inner model's inputs and outputs are in another order than its layers, in an .h5 file."""
    layers = tf_keras.layers
    p, q, a, b = (tf_keras.Input((2,), name=name) for name in "pqab")
    inner = tf_keras.Model({"q": p, "p": q}, {"z": layers.Subtract()([p, q]), "y": layers.Dense(2)(p)})
    results = inner({"q": a, "p": b})
    model = tf_keras.Model([a, b], layers.Subtract()([results["z"], results["y"]]))
    return upload(model, folder / "model.h5", [noise(2, 2), noise(2, 2, seed=1)])


@probe
def a_nested_model_with_keys_in_keras_3(folder):
    """An inner model gives a dictionary, whose entries the file refers to by number."""
    p, x = keras.Input((2,)), keras.Input((2,))
    inner = keras.Model(p, {"z": keras.layers.Dense(2)(p), "a": keras.layers.Dense(2)(p)})
    results = inner(x)
    model = keras.Model(x, keras.layers.Subtract()([results["z"], results["a"]]))
    return upload(model, folder / "model.h5", noise(2, 2))


@probe
def a_frozen_model_called_in_training(folder):
    """Frozen batch norm uses its moving statistics, whatever the call says."""
    base = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()])
    base.trainable = False
    x = keras.Input((3,))
    return upload(trained(keras.Model(x, base(x, training=True))), folder / "model.keras", noise(4, 3))


@probe
def a_frozen_model_with_a_thawed_norm_in_training(folder):
    """The model is frozen and its batch norm is not, so the batch's statistics are used."""
    base = tf_keras.Sequential([tf_keras.Input((3,)), tf_keras.layers.BatchNormalization()])
    base.trainable = False
    base.layers[0].trainable = True
    x = tf_keras.Input((3,))
    return upload(trained(tf_keras.Model(x, base(x, training=True))), folder / "model.h5", noise(4, 3))


@probe
def monte_carlo_dropout_in_a_recurrent_layer(folder):
    """Dropout in both directions of a masked layer is wired in, and the option switches it off."""
    layers, ids = tf_keras.layers, tf_keras.Input((5,), dtype="int32")
    words = layers.Embedding(8, 2, mask_zero=True)(ids)
    both = layers.Bidirectional(layers.GRU(2, dropout=0.5, recurrent_dropout=0.5, unroll=True))
    trained(tf_keras.Model(ids, both(words, training=True))).save(folder / "model.h5")
    return Upload(folder / "model.h5", calls(tf_keras.Model(ids, both(words)), PADDED_IDS), {"inference_mode": True})


@probe
def a_lambda_in_a_backbone_with_chosen_weights(folder):
    """A stand-in, learned statistics and weights in another order, all in one nested model."""
    layers, norm = tf_keras.layers, tf_keras.layers.Normalization()
    parts = [layers.Lambda(lambda x: x / 127.5 - 1), norm, layers.Dense(3, "tanh"), layers.Dense(3)]
    base = tf_keras.Sequential([tf_keras.Input((3,)), *parts])
    base.trainable = False
    (model := tf_keras.Sequential([tf_keras.Input((3,)), base])).save(folder / "model.h5")
    base.trainable, parts[2].trainable = True, False
    norm.adapt(noise(32, 3) / 2 + 0.3)
    model.save_weights(folder / "tuned.h5")
    return Upload(folder, calls(model, 100 + 50 * noise(2, 3)), {"weights": "tuned.h5"})


@probe
def a_backbone_shared_by_two_wrappers(folder):
    """One model inside two wrappers, which an .h5 file holds twice."""
    base = tf_keras.Sequential([tf_keras.Input((3,)), tf_keras.layers.Dense(2), tf_keras.layers.BatchNormalization()])
    a, b = tf_keras.Input((2, 3)), tf_keras.Input((4, 3))
    model = tf_keras.Model([a, b], [tf_keras.layers.TimeDistributed(base)(x) for x in (a, b)])
    return upload(trained(model), folder / "model.h5", [noise(2, 2, 3), noise(2, 4, 3)])


@probe
def float_ids_under_a_half_precision_policy(folder):
    """Ids that come as real numbers, above those that float16 holds exactly."""
    model = tf_keras.Sequential([tf_keras.layers.Embedding(5000, 2, input_length=2, dtype="mixed_float16")])
    return upload(trained(model), folder / "model.h5", np.float32([[2049, 4999], [0, 3001]]), tolerance=1e-3)


@probe
def bytes_into_a_keras_3_model(folder):
    """uint8 pixels, which one layer casts before it scales them and an operation would let wrap round."""
    x = keras.Input((3,), dtype="uint8")
    model = keras.Model(x, [keras.layers.Rescaling(1 / 127.5, -1)(x), keras.ops.cast(x - 128, "float32")])
    return upload(model, folder / "model.keras", np.uint8([[0, 127, 255], [128, 1, 200]]))


@probe
def counts_of_tokens(folder):
    """Repeated tokens are counted, and the same layer in another mode marks each once."""
    x = tf_keras.Input((5,), dtype="int32")
    counts, marks = (tf_keras.layers.CategoryEncoding(8, mode)(x) for mode in ("count", "multi_hot"))
    return upload(tf_keras.Model(x, tf.stack([counts, marks], 1)), folder / "model.h5", PADDED_IDS)
