"""Keras models that are aimed at what Keras's own loaders restore, and at cuts. The model in memory gives results."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tests.probes.probe import Upload, probe
from tests.probes.round1_keras import PADDED_IDS, calls, trained, upload
from tests.support import noise


def apart(model, folder, weights="weights.h5"):
    (folder / "model.json").write_text(model.to_json())
    model.save_weights(folder / weights)
    return folder


@probe
def adapted_words_in_keras_2(folder):
    """A learned vocabulary that Keras 2 stores as an asset."""
    (lookup := tf_keras.layers.StringLookup()).adapt(["red", "red", "green", "grün"])
    x = tf_keras.Input((1,), dtype="string")
    model = tf_keras.Model(x, tf_keras.layers.Embedding(4, 2)(lookup(x)))
    return upload(model, folder / "model.keras", np.array([["grün"], ["red"], [""], ["blue"]], object))


@probe
def adapted_buckets_beside_an_architecture(folder):
    """Boundaries that were learned after the architecture was written."""
    buckets = tf_keras.layers.Discretization(num_bins=3)
    model = tf_keras.Sequential([tf_keras.Input((2,)), buckets, tf_keras.layers.Embedding(3, 2)])
    (folder / "model.json").write_text(model.to_json())
    buckets.adapt(noise(90))
    model.save_weights(folder / "weights.h5")
    return Upload(folder, calls(model, noise(6, 2)))


@probe
def statistics_in_the_chosen_weights(folder):
    """A nested Normalization whose statistics come from another file than the model."""
    norm = keras.layers.Normalization()
    model = keras.Sequential([keras.Input((3,)), keras.Sequential([keras.Input((3,)), norm]), keras.layers.Dense(2)])
    model.save(folder / "model.h5")
    norm.adapt(7 + 3 * noise(32, 3))
    model.save_weights(folder / "best.weights.h5")
    return Upload(folder, calls(model, noise(3, 3)), {"weights": "best.weights.h5"})


def _transfer_model(frozen):
    layers = tf_keras.layers
    base = tf_keras.Sequential([tf_keras.Input((4,)), *(layers.Dense(4, "tanh") for _ in range(3))])
    for layer in base.layers[:frozen]:
        layer.trainable = False
    return tf_keras.Sequential([tf_keras.Input((4,)), base, layers.Dense(2)])


@probe(warned="another order")
def weights_from_a_partly_frozen_rebuild(folder):
    """The weights come from a second build of the model, whose layers are numbered on, with two of them frozen."""
    (folder / "model.json").write_text(_transfer_model(0).to_json())
    (tuned := trained(_transfer_model(2))).save_weights(folder / "tuned.h5")
    return Upload(folder, calls(tuned, noise(3, 4)))


@probe(warned="another order")
def weights_with_the_heads_in_another_order(folder):
    """Two named heads of one shape, which the training script listed the other way round."""
    x = tf_keras.Input((4,), name="x")
    age, weight = (tf_keras.layers.Dense(1, name=name)(x) for name in ("age", "weight"))
    trained(tf_keras.Model(x, [weight, age])).save_weights(folder / "weights.h5")
    (folder / "model.json").write_text((model := tf_keras.Model(x, [age, weight])).to_json())
    return Upload(folder, calls(model, noise(3, 4)))


@probe
def a_nested_model_called_three_times(folder):
    """An .h5 file numbers a nested model's calls, and Keras 3 counts them in another way than Keras 2."""
    x = keras.Input((3,))
    step = keras.Model(x, keras.layers.Dense(3, "tanh")(x))
    y = keras.Input((3,))
    first = step(y)
    second = step(first)
    model = keras.Model(y, [keras.layers.Subtract()([step(second), first]), second])
    return upload(trained(model), folder / "model.h5", noise(3, 3))


@probe
def a_partly_frozen_backbone_in_keras_3(folder):
    """A frozen model with one layer thawed, whose weights an .h5 file lists in an order of its own."""
    base = keras.Sequential([keras.Input((4,)), *(keras.layers.Dense(4, "tanh") for _ in range(3))])
    base.trainable = False
    base.layers[-1].trainable = True
    model = keras.Sequential([keras.Input((4,)), base, keras.layers.Dense(2)])
    return upload(trained(model), folder / "model.h5", noise(3, 4))


@probe
def one_frozen_kernel(folder):
    """A single weight is frozen, which no architecture records."""
    model = trained(keras.Sequential([keras.Input((4,)), keras.layers.LayerNormalization(), keras.layers.Dense(2)]))
    model.layers[0].gamma.trainable = False
    return upload(model, folder / "model.h5", noise(3, 4))


@probe(warned="mask")
def a_cut_after_a_mask_in_keras_3(folder):
    """The mask is made from the ids, which the cut would otherwise drop."""
    ids = keras.Input((5,), dtype="int32", name="ids")
    embedding = keras.layers.Embedding(8, 3, mask_zero=True, name="words")
    model = trained(keras.Model(ids, keras.layers.GlobalAveragePooling1D()(embedding(ids))))
    model.save(folder / "model.keras")
    feed = {"words": np.asarray(embedding(PADDED_IDS[:3])), "ids": PADDED_IDS[:3]}
    return Upload(folder / "model.keras", [(feed, [model.predict_on_batch(PADDED_IDS[:3])])], {"inputs": "words"})


@probe
def a_mask_through_concatenation_in_an_h5_file(folder):
    """Keras 3 writes the arithmetic of masks as operations, with arguments that its old format may lose."""
    words, tags = (keras.Input((5,), dtype="int32") for _ in range(2))
    both = [keras.layers.Embedding(8, 2, mask_zero=True)(x) for x in (words, tags)]
    model = keras.Model([words, tags], keras.layers.GlobalAveragePooling1D()(keras.layers.Concatenate()(both)))
    return upload(trained(model), folder / "model.h5", [PADDED_IDS[:2], PADDED_IDS[[1, 0]]])


@probe
def layers_as_activations(folder):
    """An activation that is a layer with settings, and one that is a function of tf.nn."""
    layers = tf_keras.layers
    parts = [layers.Dense(4, layers.LeakyReLU(0.05), input_shape=(3,)), layers.Dense(4, tf.nn.leaky_relu)]
    model = tf_keras.Sequential([*parts, layers.Dense(4, layers.ReLU(1.5, 0.1, 0.2))])
    return upload(trained(model), folder / "model.h5", 3 * noise(5, 3))


@probe(refused="BatchNormalization")
def a_subclass_that_only_changes_the_call(folder):
    """Monte Carlo dropout's usual trick on batch norm, under Keras's name, in a file that records modules."""

    class BatchNormalization(tf_keras.layers.BatchNormalization):
        def call(self, inputs, training=None):
            return super().call(inputs, training=True)

    model = tf_keras.Sequential([tf_keras.Input((3,)), BatchNormalization()])
    return upload(trained(model), folder / "model.keras", noise(4, 3))


@probe(refused="Dense")
def an_architecture_with_an_own_subclass(folder):
    """A weight-standardised layer under Keras's name, in a JSON architecture."""

    class Dense(keras.layers.Dense):
        def call(self, inputs):
            return inputs @ (self.kernel / keras.ops.std(self.kernel, 0)) + self.bias

    model = trained(keras.Sequential([keras.Input((3,)), Dense(2)]))
    return Upload(apart(model, folder, "model.weights.h5"), calls(model, noise(4, 3)))


@probe
def a_model_that_keras_quantised(folder):
    """An int8 policy, under which Keras 3 rounds each row of activations."""
    model = trained(keras.Sequential([keras.Input((6,)), keras.layers.Dense(5, "relu"), keras.layers.Dense(2)]))
    model.quantize("int8")
    return upload(model, folder / "model.keras", noise(4, 6), np.zeros((1, 6), np.float32), tolerance=2e-3)


@probe
def a_low_rank_adapter_in_an_h5_file(folder):
    """LoRA weights, which follow the frozen kernel in a file."""
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    model.layers[0].enable_lora(4, lora_alpha=16)
    return upload(trained(model), folder / "model.h5", noise(3, 4))


@probe
def output_keys_that_cross(folder):
    """Each output's key is the name of the other's layer."""
    x = tf_keras.Input((3,))
    mean, spread = (tf_keras.layers.Dense(2, name=name)(x) for name in ("mean", "spread"))
    (model := tf_keras.Model(x, {"mean": spread, "spread": mean})).save(folder / "model.h5")
    options = {"rename_outputs": {"mean": "spread", "spread": "mean"}}
    return Upload(folder / "model.h5", [([noise(2, 3)], model.predict_on_batch(noise(2, 3)))], options)


@probe
def a_shared_layer_with_one_call_in_training(folder):
    """One call of a batch norm updates the moving statistics that its other call reads, so those are state."""
    layers, x = tf_keras.layers, tf_keras.Input((3,))
    norm = layers.BatchNormalization()
    inner = tf_keras.Sequential([layers.Dropout(0.5, input_shape=(3,)), layers.Dense(3)])
    model = trained(tf_keras.Model(x, [inner(norm(x, training=False), training=False), norm(x, training=True)]))
    model.save(folder / "model.h5")
    return Upload(folder / "model.h5", calls(model, noise(6, 3), noise(6, 3, seed=1)))
