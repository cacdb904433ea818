"""Keras models that are aimed at misplaced weights and at settings that a file may lose."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tests.probes.probe import Upload, probe
from tests.probes.round1_keras import PADDED_IDS, calls, trained, upload
from tests.probes.round2_keras import apart
from tests.support import noise


@probe(warned="another order")
def swapped_towers_in_keras_3_weights(folder):
    """A .weights.h5 file numbers layers by class, in the order of the model that saved it."""
    a, b = keras.Input((3,), name="a"), keras.Input((3,), name="b")
    first, second = keras.layers.Dense(2, name="first")(a), keras.layers.Dense(2, name="second")(b)
    (model := keras.Model([a, b], keras.layers.Add()([first, second]))).save(folder / "model.keras")
    trained(keras.Model([a, b], keras.layers.Add()([second, first]))).save_weights(folder / "best.weights.h5")
    return Upload(folder, calls(model, [noise(2, 3), noise(2, 3, seed=1)]), {"weights": "best.weights.h5"})


@probe
def fine_tuned_weights_beside_a_frozen_model(folder):
    """Convolutions and batch norm, whose misplaced weights have the wrong shapes."""
    layers = tf_keras.layers
    blocks = [layer for _ in range(2) for layer in (layers.Conv2D(3, 2), layers.BatchNormalization())]
    base = tf_keras.Sequential([tf_keras.Input((5, 5, 2)), *blocks])
    base.trainable = False
    model = tf_keras.Sequential([tf_keras.Input((5, 5, 2)), base, layers.Flatten(), layers.Dense(2)])
    model.save(folder / "model.h5")
    base.trainable = True
    trained(model).save_weights(folder / "tuned.h5")
    return Upload(folder, calls(model, noise(2, 5, 5, 2)), {"weights": "tuned.h5"})


@probe
def a_frozen_backbone_over_time(folder):
    """A nested model inside a wrapper, half frozen after its architecture was written."""
    layers = tf_keras.layers
    base = tf_keras.Sequential([tf_keras.Input((3,)), layers.Dense(3, "tanh"), layers.Dense(3)])
    model = trained(tf_keras.Sequential([tf_keras.Input((None, 3)), layers.TimeDistributed(base)]))
    (folder / "model.json").write_text(model.to_json())
    base.layers[0].trainable = False
    model.save_weights(folder / "weights.h5")
    return Upload(folder, calls(model, noise(2, 4, 3)))


@probe
def one_frozen_direction(folder):
    """The two directions of a layer have weights of the same names and shapes."""
    both = tf_keras.layers.Bidirectional(tf_keras.layers.SimpleRNN(2, unroll=True))
    model = trained(tf_keras.Sequential([tf_keras.Input((3, 2)), both]))
    both.forward_layer.trainable = False
    return upload(model, folder / "model.h5", noise(2, 3, 2))


@probe
def a_frozen_projection_in_attention(folder):
    """Attention's four projections have weights of the same last names, and three have the same shapes."""
    x, attention = keras.Input((3, 4)), keras.layers.MultiHeadAttention(2, 2)
    model = trained(keras.Model(x, attention(x, x)))
    attention.key_dense.trainable = attention.output_dense.trainable = False
    return upload(model, folder / "model.h5", noise(2, 3, 4))


@probe
def a_frozen_square_kernel(folder):
    """A recurrent layer whose input kernel is fixed, as in a reservoir, and has the shape of the other."""
    reservoir = keras.layers.SimpleRNN(3, use_bias=False, unroll=True)
    model = trained(keras.Sequential([keras.Input((4, 3)), reservoir]))
    reservoir.cell.kernel.trainable = False
    return upload(model, folder / "model.h5", noise(2, 4, 3))


@probe
def adapted_buckets_in_keras_3_weights(folder):
    """Learned boundaries, in an architecture beside its weights."""
    (buckets := keras.layers.Discretization(num_bins=3)).adapt(noise(90))
    model = keras.Sequential([keras.Input((2,)), buckets, keras.layers.Embedding(3, 2)])
    return Upload(apart(model, folder, "model.weights.h5"), calls(model, noise(6, 2)))


@probe
def given_statistics_in_a_nested_model(folder):
    """Statistics that are settings, in one model with others that were learned and are inverted."""
    (prices := keras.layers.Normalization(invert=True)).adapt(100 + 9 * noise(32, 2))
    given = keras.layers.Normalization(mean=[1.0, 2.0], variance=[4.0, 0.0])
    inner = keras.Sequential([keras.Input((2,)), given, keras.layers.Dense(2, "tanh"), prices])
    return upload(keras.Sequential([keras.Input((2,)), inner]), folder / "model.h5", np.float32([[3, 2], [0, 2]]))


@probe(refused="Flip")
def operations_with_settings_in_an_h5_file(folder):
    """Axes, slices and constants among the arguments of operations, whose module this format does not record."""
    x, ops = keras.Input((3, 4)), keras.ops
    y = ops.mean(x, axis=(1, 2), keepdims=True) + ops.softmax(x, axis=1) * np.float32([1, 2, 3, 4])
    model = keras.Model(x, [ops.clip(2 - y, 0, 1.5), ops.max(ops.flip(y, axis=1), axis=-1)])
    return upload(model, folder / "model.h5", noise(2, 3, 4))


@probe
def a_mask_through_a_lambda(folder):
    """A Lambda that scales embeddings drops their mask, and its stand-in has to do so too."""
    layers = tf_keras.layers
    parts = [layers.Embedding(8, 3, mask_zero=True, input_length=5), layers.Lambda(lambda x: x * 8.0)]
    model = tf_keras.Sequential([*parts, layers.GlobalAveragePooling1D()])
    return upload(model, folder / "model.h5", np.float32(PADDED_IDS))


@probe
def causal_attention_of_keras_2(folder):
    """A call argument, a learned scale and masks on both sides."""
    ids = tf_keras.Input((None,), dtype="int32")
    x = tf_keras.layers.Embedding(8, 3, mask_zero=True)(ids)
    model = tf_keras.Model(ids, tf_keras.layers.Attention(use_scale=True)([x, x], use_causal_mask=True))
    return upload(trained(model), folder / "model.h5", PADDED_IDS)


@probe
def augmentation_at_other_sizes(folder):
    """Random crops, zooms and brightness at inference, on pictures smaller and larger than the crop."""
    layers = tf_keras.layers
    parts = [layers.RandomCrop(6, 4), layers.RandomZoom(0.2), layers.RandomBrightness(0.2, (0, 1))]
    model = tf_keras.Sequential([tf_keras.Input((None, None, 1)), *parts])
    return upload(model, folder / "model.keras", *(3 * noise(2, *size, 1) for size in ((3, 9), (6, 4), (21, 10))))


@probe
def an_input_beside_its_own_copy(folder):
    """An output that is an input, and one that comes twice, in a nested structure."""
    x = tf_keras.Input((3,), name="x")
    y = tf_keras.layers.Dense(3)(x)
    return upload(tf_keras.Model(x, {"z": [y, x], "a": tf.nn.relu(y), "m": y}), folder / "model.h5", noise(2, 3))


@probe
def hashed_ids(folder):
    """Ids in the billions, hashed into buckets."""
    x = keras.Input((1,), dtype="int64")
    model = keras.Model(x, keras.layers.Embedding(7, 2)(keras.layers.Hashing(7, mask_value=0)(x)))
    return upload(model, folder / "model.keras", np.int64([[0], [1], [5_000_000_001]]))
