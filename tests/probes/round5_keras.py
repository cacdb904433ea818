"""Keras models that are aimed at unusual orders of layers and weights, at wired-in flags and at rarer settings."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tests.probes.probe import Upload, probe
from tests.probes.round1_keras import PADDED_IDS, calls, trained, upload
from tests.support import noise


@probe
def frozen_batch_norm_in_a_thawed_backbone(folder):
    """Keras's recipe for fine-tuning, three models deep, with weights saved apart."""
    layers = tf_keras.layers

    def block():
        return tf_keras.Sequential([tf_keras.Input((3,)), layers.Dense(3), layers.BatchNormalization()])

    base = tf_keras.Sequential([tf_keras.Input((3,)), *(block() for _ in range(11))])
    model = trained(tf_keras.Sequential([tf_keras.Input((3,)), base]))
    (folder / "model.json").write_text(model.to_json())
    for each in base.layers:
        each.layers[1].trainable = False
    model.save_weights(folder / "weights.h5")
    return Upload(folder, calls(model, noise(2, 3)))


@probe(warned="another order")
def swapped_branches_in_a_nested_model(folder):
    """The order of the branches differs one level down, in Keras 3's layout."""
    x = keras.Input((3,))
    gate, value = keras.layers.Dense(3, "sigmoid", name="gate")(x), keras.layers.Dense(3, name="value")(x)

    def around(parts):
        return keras.Sequential([keras.Input((3,)), keras.Model(x, keras.layers.Multiply()(parts), name="unit")])

    (folder / "model.json").write_text(around([gate, value]).to_json())
    (model := trained(around([value, gate]))).save_weights(folder / "model.weights.h5")
    return Upload(folder, calls(model, noise(2, 3)))


@probe(warned="another order")
def swapped_heads_of_a_second_build(folder):
    """Heads without names of their own, which a second build numbers on and lists the other way round."""

    def heads(step):
        x = tf_keras.Input((3,))
        return tf_keras.Model(x, [tf_keras.layers.Dense(2)(x) for _ in range(2)][::step])

    (folder / "model.json").write_text(heads(1).to_json())
    (model := trained(heads(-1))).save_weights(folder / "weights.h5")
    return Upload(folder, [([noise(2, 3)], model.predict_on_batch(noise(2, 3))[::-1])])


@probe
def a_frozen_gamma_in_a_nested_model(folder):
    """One weight is frozen among several layers of one kind, in a whole model's file."""
    base = keras.Sequential([keras.Input((3,)), *(keras.layers.BatchNormalization() for _ in range(2))])
    model = trained(keras.Sequential([keras.Input((3,)), base]))
    base.layers[0].gamma.trainable = False
    return upload(model, folder / "model.h5", noise(2, 3))


@probe(refused="Shape mismatch")
def a_frozen_depthwise_half(folder):
    """A separable convolution with a fixed blur, whose misplaced weights have the wrong shapes."""
    blur = keras.layers.SeparableConv2D(2, 3)
    model = trained(keras.Sequential([keras.Input((4, 4, 2)), blur]))
    blur.depthwise_kernel.trainable = False
    return upload(model, folder / "model.h5", noise(2, 4, 4, 2))


@probe(refused="Calibrated")
def a_subclass_of_a_functional_model(folder):
    """The author's `call` wraps the graph of layers, which is all that the file holds."""

    class Calibrated(tf_keras.Model):
        def call(self, inputs, training=None, mask=None):
            return super().call(inputs, training, mask) / 2.5

    x = tf_keras.Input((3,))
    return upload(Calibrated(x, tf_keras.layers.Dense(2)(x)), folder / "model.h5", noise(2, 3))


@probe(refused="Sequential")
def a_subclass_of_sequential(folder):
    """The same in Keras 3's archive."""

    class Sequential(keras.Sequential):
        def call(self, inputs, training=None, mask=None):
            return super().call(inputs / 255, training=training, mask=mask)

    return upload(Sequential([keras.Input((3,)), keras.layers.Dense(2)]), folder / "model.keras", noise(2, 3))


@probe
def a_backbone_called_for_inference(folder):
    """`training=False` on a model with dropout, noise and batch norm, inside a wrapper."""
    layers = keras.layers
    base = keras.Sequential(
        [keras.Input((3,)), layers.GaussianNoise(1), layers.BatchNormalization(), layers.Dropout(0.5)]
    )
    x = keras.Input((2, 3))
    model = trained(keras.Model(x, layers.TimeDistributed(base)(x, training=False)))
    return upload(model, folder / "model.h5", noise(3, 2, 3))


@probe
def time_on_the_first_axis(folder):
    """A recurrent layer for which the first axis is time and the second the batch."""
    layer = tf_keras.layers.SimpleRNN(2, time_major=True)
    model = trained(tf_keras.Sequential([tf_keras.Input((None, 3)), layer]))
    return upload(model, folder / "model.h5", noise(5, 2, 3), noise(1, 4, 3))


@probe
def letterboxing(folder):
    """A resize that pads to the aspect ratio, with a fill value."""
    layer = keras.layers.Resizing(6, 6, pad_to_aspect_ratio=True, fill_value=114.0)
    return upload(keras.Sequential([keras.Input((4, 9, 1)), layer]), folder / "model.h5", 50 * noise(2, 4, 9, 1))


@probe
def a_backward_layer_of_its_own(folder):
    """Two directions of different classes, averaged under a mask."""
    layers, settings = tf_keras.layers, {"return_sequences": True, "unroll": True}
    backward = layers.GRU(2, go_backwards=True, **settings)
    both = layers.Bidirectional(layers.SimpleRNN(2, **settings), "ave", backward_layer=backward)
    model = tf_keras.Sequential([tf_keras.Input((5,), dtype="int32"), layers.Embedding(8, 2, mask_zero=True), both])
    return upload(trained(model), folder / "model.h5", PADDED_IDS)


@probe(refused="Keras cannot load")
def constants_among_the_operations(folder):
    """Constants of several types in operator layers, which Keras cannot load from its own file."""
    x = tf_keras.Input((4, 3))
    y = tf.where(x[:, ::-2] == -1.0, np.float32([0.1, 0.2, 0.3]), x[:, 1::2] ** 2)
    return upload(tf_keras.Model(x, tf.cast(y, tf.int32) // -2), folder / "model.h5", np.round(2 * noise(4, 4, 3)))
