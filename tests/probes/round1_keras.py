"""Keras models that are aimed at names, saved state, masks and weights. The model in memory gives the results."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tests.probes.probe import Upload, probe
from tests.support import noise

PADDED_IDS = np.array([[3, 1, 4, 1, 5], [2, 7, 0, 0, 0], [0, 0, 6, 0, 2], [0, 0, 0, 0, 0]], np.int32)


def trained(model, seed=0):
    """Give each weight values that it was not initialised with. Variances stay positive."""
    for number, weight in enumerate(model.weights):
        if "float" in str(weight.dtype):
            values = noise(*weight.shape, seed=seed + number) / 2
            weight.assign(np.abs(values) + 0.5 if "variance" in weight.name else values)
    return model


def calls(model, *feeds):
    """A call for each feed, which is an array or a list of arrays."""
    return [(tf.nest.flatten(feed), tf.nest.flatten(model.predict_on_batch(feed))) for feed in feeds]


def upload(model, path, *feeds, **settings):
    model.save(path)
    return Upload(path, calls(model, *feeds), **settings)


@probe
def adapted_normalisation_in_a_nested_model(folder):
    """An .h5 loader that restores the statistics and does not apply them."""
    readings = 40 + 9 * noise(64, 3)
    (norm := keras.layers.Normalization()).adapt(readings)
    x = keras.Input((3,))
    model = keras.Model(x, keras.layers.Dense(2)(keras.Sequential([keras.Input((3,)), norm], name="prepare")(x)))
    return upload(model, folder / "model.h5", readings[:5], 0 * readings[:1])


@probe(refused="vocabulary")
def adapted_lookup_in_an_h5_file(folder):
    """A vocabulary that was learned, and that this kind of file may not hold."""
    (lookup := keras.layers.IntegerLookup()).adapt(np.array([1001, 1001, 17, 5_000_000_000]))
    model = keras.Sequential([keras.Input((2,), dtype="int64"), lookup, keras.layers.Embedding(4, 3)])
    return upload(model, folder / "model.h5", np.array([[1001, 17], [5_000_000_000, 3]]))


@probe
def adapted_buckets(folder):
    """Values exactly on learned bucket boundaries."""
    (buckets := keras.layers.Discretization(num_bins=4)).adapt(np.arange(100, dtype=np.float32) * 50)
    model = keras.Sequential([keras.Input((3,)), buckets, keras.layers.Embedding(4, 2)])
    return upload(model, folder / "model.keras", np.float32([buckets.bin_boundaries, [-1, 2000, 1e9]]))


@probe(warned="further result")
def a_state_numbered_like_another_output(folder):
    """The second result of `gru` and the layer `gru_1` compete for one name."""
    x = tf_keras.Input((4, 2), name="x")
    steps, state = tf_keras.layers.GRU(3, return_sequences=True, return_state=True, unroll=True, name="gru")(x)
    model = tf_keras.Model(x, [steps, state, tf_keras.layers.GRU(3, unroll=True, name="gru_1")(steps)])
    model.save(folder / "model.h5")
    first, _, last = model.predict_on_batch(noise(2, 4, 2))
    return Upload(folder / "model.h5", [([noise(2, 4, 2)], {"gru": first, "gru_1": last})])


@probe(warned="dictionary")
def keys_that_cross_the_layers_names(folder):
    """The author calls the model by its dictionary's keys, and each key is the name of the other input."""
    a, b = keras.Input((3,), name="left"), keras.Input((3,), name="right")
    model = keras.Model({"right": a, "left": b}, keras.layers.Dense(2)(a - 2 * b))
    model.save(folder / "model.keras")
    feed = {"left": noise(2, 3), "right": noise(2, 3, seed=1)}
    return Upload(folder / "model.keras", [(feed, [model.predict_on_batch(feed)])])


@probe
def a_shape_for_the_second_input_alone(folder):
    """`inputs` names one input, and `rename_inputs` lists all of them in the model's order."""
    a, b = tf_keras.Input((3,), name="a"), tf_keras.Input((3,), name="b")
    model = tf_keras.Model([a, b], tf_keras.layers.Dense(2)(tf_keras.layers.Subtract()([a, b])))
    model.save(folder / "model.h5")
    feed = {"query": noise(2, 3), "document": noise(2, 3, seed=1)}
    options = {"inputs": "b[batch,3]", "rename_inputs": list(feed)}
    return Upload(folder / "model.h5", [(feed, [model.predict_on_batch(list(feed.values()))])], options)


@probe(warned="mask")
def a_cut_after_a_masking_embedding(folder):
    """The mask travels beside the tensor at which the model is cut."""
    layers = tf_keras.layers
    embedding = layers.Embedding(8, 3, mask_zero=True, input_length=5, name="words")
    model = trained(tf_keras.Sequential([embedding, layers.GlobalAveragePooling1D(), layers.Dense(2)]))
    model.save(folder / "model.h5")
    call = [embedding(PADDED_IDS[:3]).numpy()], [model.predict_on_batch(PADDED_IDS[:3])]
    return Upload(folder / "model.h5", [call], {"inputs": "words"})


@probe(refused="swish")
def own_swish_in_an_h5_file(folder):
    """The author's function has a name that Keras 3 accepts, and never writes."""

    def swish(x):
        return x * keras.ops.sigmoid(1.702 * x)

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, activation=swish)])
    return upload(model, folder / "model.h5", 3 * noise(4, 3))


@probe(warned="tanh form")
def own_gelu_in_keras_2(folder):
    """BERT's tanh form of GELU, under the name of the exact one."""

    def gelu(x):
        return 0.5 * x * (1 + tf.tanh(0.7978845608 * (x + 0.044715 * x**3)))

    model = tf_keras.Sequential([tf_keras.layers.Dense(64, activation=gelu, input_shape=(3,))])
    return upload(trained(model), folder / "model.h5", 3 * noise(8, 3), tolerance=1e-5)


@probe
def weights_saved_after_unfreezing(folder):
    """An .h5 file lists a nested model's trainable weights first, so fine-tuning changes their order."""
    layers = tf_keras.layers
    parts = [layers.BatchNormalization(input_shape=(4,)), layers.ReLU(), layers.BatchNormalization()]
    base = tf_keras.Sequential(parts, name="base")
    base.trainable = False
    model = tf_keras.Sequential([base, layers.Dense(2)])
    (folder / "model.json").write_text(model.to_json())
    base.trainable = True
    model.set_weights([np.abs(noise(*weight.shape, seed=n)) + 0.2 for n, weight in enumerate(model.weights)])
    model.save_weights(folder / "tuned.h5")
    return Upload(folder, calls(model, noise(3, 4)))


@probe
def a_model_with_add_loss(folder):
    """The layers that `add_loss` and `add_metric` leave in the architecture."""
    x = tf_keras.Input((5,))
    code = tf_keras.layers.Dense(2)(x)
    model = tf_keras.Model(x, tf_keras.layers.Dense(5)(code))
    model.add_loss(0.1 * tf.reduce_mean(tf.square(code)))
    model.add_metric(tf.reduce_mean(code), name="mean_code")
    return upload(model, folder / "model.h5", noise(3, 5))


@probe(refused="could not be loaded")
def a_layer_shared_by_two_nested_models(folder):
    """Weights that an archive stores once, under two owners. Keras cannot load this file of its own."""
    shared = keras.layers.Dense(3, activation="tanh")
    towers = [keras.Sequential([keras.Input((4,)), shared, keras.layers.Dense(2)]) for _ in range(2)]
    inputs = [keras.Input((4,), name=name) for name in ("user", "item")]
    score = keras.layers.Dot(1, normalize=True)([tower(x) for tower, x in zip(towers, inputs, strict=True)])
    return upload(trained(keras.Model(inputs, score)), folder / "model.keras", [noise(3, 4), noise(3, 4, seed=1)])


@probe
def masked_causal_attention_in_an_h5_file(folder):
    """Call arguments and implicit masks in Keras 3's old format, with a row that is all padding."""
    ids = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(8, 4, mask_zero=True)(ids)
    x = keras.layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)
    model = trained(keras.Model(ids, keras.layers.Dense(2)(x)))
    return upload(model, folder / "model.h5", PADDED_IDS, PADDED_IDS[:, :1])


@probe
def masking_with_a_marker(folder):
    """A mask from -999 that passes through a nested model to a backward layer."""
    layers = tf_keras.layers
    inner = tf_keras.Sequential([layers.Dense(3, input_shape=(None, 2)), layers.LSTM(2, go_backwards=True)])
    model = trained(tf_keras.Sequential([layers.Masking(-999.0, input_shape=(None, 2)), inner]))
    series = np.where(PADDED_IDS[..., None] == 0, np.float32(-999), noise(4, 5, 2))
    series[0, 2, 0] = -999
    return upload(model, folder / "model.h5", series, series[:1, :1])


@probe
def batch_statistics_by_position(folder):
    """`training` is given as a positional argument."""
    layers, x = tf_keras.layers, tf_keras.Input((3,))
    model = trained(tf_keras.Model(x, layers.Dense(2)(layers.BatchNormalization()(x, True))))
    model.save(folder / "model.keras")
    gamma, beta, mean, variance, kernel, bias = model.get_weights()
    rows = noise(4, 3)
    expected = ((rows - mean) / np.sqrt(variance + 1e-3) * gamma + beta) @ kernel + bias
    return Upload(folder / "model.keras", [([rows], [expected])], {"inference_mode": True})


@probe
def a_lambda_on_bytes(folder):
    """Arithmetic on uint8 pixels, which division turns into real numbers."""
    x = tf_keras.Input((4, 4, 3), dtype="uint8")
    model = tf_keras.Model(x, tf_keras.layers.Conv2D(2, 3)(tf_keras.layers.Lambda(lambda pixels: pixels / 255)(x)))
    return upload(model, folder / "model.h5", np.arange(160, 256, dtype=np.uint8).reshape(2, 4, 4, 3))


@probe
def double_precision_times(folder):
    """A float64 policy on time stamps that float32 cannot tell apart."""
    x = keras.Input((2,), dtype="float64")
    hours = keras.layers.Rescaling(1 / 3600, -1.7e9 / 3600, dtype="float64")(x)
    model = keras.Model(x, keras.layers.Dense(2, dtype="float64")(hours))
    return upload(model, folder / "model.keras", 1.7e9 + np.array([[1.0, 2], [30, 7200]]), tolerance=1e-7)


@probe
def an_inverted_normalisation_at_the_end(folder):
    """A setting that turns a layer round, on statistics that were learned."""
    (prices := tf_keras.layers.Normalization(invert=True)).adapt(3e5 + 5e4 * noise(32, 1))
    model = tf_keras.Sequential([tf_keras.layers.Dense(1, input_shape=(4,)), prices])
    return upload(model, folder / "model.h5", noise(3, 4))
