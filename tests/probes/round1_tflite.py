"""TFLite models that are aimed at signatures, quantised ends and sizes. LiteRT gives the results."""

import numpy as np
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.probes.probe import Upload, probe
from tests.support import noise

SMALLER = {"optimizations": [tf.lite.Optimize.DEFAULT]}


def spec(name, *shape, dtype="float32"):
    return tf.TensorSpec(shape, dtype, name)


def written(folder, signatures, module=None, **settings):
    """Convert a SavedModel. Each signature is a function, then its inputs. `settings` are the converter's."""
    traced = {
        key: tf.function(function, autograph=False).get_concrete_function(*inputs)
        for key, (function, *inputs) in signatures.items()
    }
    tf.saved_model.save(module or tf.Module(), str(folder / "saved"), traced)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved"), signature_keys=list(traced))
    converter.target_spec.supported_types = settings.pop("supported_types", [])
    vars(converter).update(settings)
    (folder / "model.tflite").write_bytes(converter.convert())
    return folder / "model.tflite"


def serving(folder, *function_and_inputs, **settings):
    return written(folder, {"serving_default": function_and_inputs}, **settings)


def calls(path, *feeds, key=None):
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return [
        (feed, Interpreter(str(path), experimental_op_resolver_type=kernels).get_signature_runner(key)(**feed))
        for feed in feeds
    ]


def row_by_row(path, name, rows):
    """One call on all of the rows, with the results of a call on each."""
    results = [result for _, result in calls(path, *({name: row[None]} for row in rows))]
    return {name: rows}, {key: np.concatenate([result[key] for result in results]) for key in results[0]}


@probe
def a_random_signature_beside_the_default(folder):
    """Only the signature that is not converted draws random numbers."""
    encode = lambda x: {"mean": x @ noise(4, 2)}, spec("x", None, 4)
    sample = lambda z: {"x": (z + tf.random.normal(tf.shape(z))) @ noise(2, 4)}, spec("z", None, 2)
    path = written(folder, {"serving_default": encode, "sample": sample})
    return Upload(path, calls(path, {"x": noise(3, 4)}, key="serving_default"))


@probe
def signatures_with_loops_of_their_own(folder):
    """The chosen signature is not the first, and the other's loop holds an operator that cannot be converted."""

    def repeat(step):
        return lambda x: {"y": tf.while_loop(lambda n, _: n < tf.shape(x)[0], lambda n, y: (n + 1, step(y)), (0, x))[1]}

    def bucket(y):
        return tf.cast(tf.raw_ops.Bucketize(input=y, boundaries=[0.0, 1.0]), tf.float32)

    steps = {"bucket": bucket, "smooth": lambda y: tf.tanh(y @ noise(3, 3))}
    path = written(folder, {key: (repeat(step), spec("x", None, 3)) for key, step in steps.items()})
    return Upload(path, calls(path, {"x": noise(1, 3)}, {"x": noise(11, 3)}, key="smooth"), {"signature": "smooth"})


@probe
def twelve_outputs_of_one_shape(folder):
    """Signature keys, tensor names and positions are each in another order."""
    inputs = spec("zeta", None, 2), spec("alpha", None, 2)
    path = serving(folder, lambda zeta, alpha: [zeta * n - alpha for n in range(2, 14)], *inputs)
    return Upload(path, calls(path, {"zeta": noise(3, 2), "alpha": noise(3, 2, seed=1)}))


@probe
def bytes_in_and_a_class_out(folder):
    """Quantised scores tie often, and the class must be the first of them."""
    path = serving(
        folder,
        lambda x: {"label": tf.argmax(tf.nn.relu6(x / 16 - 4), -1)},
        spec("x", None, 6),
        representative_dataset=lambda: [{"x": np.float32([[0, 255, 3, 90, 17, 200]])}],
        inference_input_type=tf.uint8,
        **SMALLER,
    )
    pixels = np.uint8([[0, 0, 0, 0, 0, 0], [170, 255, 200, 3, 255, 9], [1, 2, 3, 100, 100, 64]])
    return Upload(path, calls(path, {"x": pixels}))


@probe
def inputs_beyond_the_calibrated_range(folder):
    """An int8 model saturates where the float one would not."""
    path = serving(
        folder,
        lambda x: {"y": tf.concat([x @ noise(4, 3) / 4, tf.nn.relu(x)], -1)},
        spec("x", None, 4),
        representative_dataset=lambda: [{"x": noise(32, 4) / 100}],
        **SMALLER,
    )
    return Upload(path, calls(path, {"x": noise(5, 4) / 100}, {"x": 1e4 * noise(5, 4)}), tolerance=5e-4)


@probe
def an_eight_bit_embedding_with_padding(folder):
    """Dynamic-range weights in a table, pooled under a mask that may be empty."""

    def pooled(ids):
        mask = tf.expand_dims(tf.cast(ids > 0, tf.float32), -1)
        return {"y": tf.reduce_sum(tf.gather(noise(300, 8), ids) * mask, 1) / tf.maximum(tf.reduce_sum(mask, 1), 1e-9)}

    path = serving(folder, pooled, spec("ids", None, None, dtype="int32"), **SMALLER)
    return Upload(path, calls(path, {"ids": np.int32([[299, 1, 0], [0, 0, 0]])}, {"ids": np.int32([[7]])}))


@probe
def half_precision_constants_out_of_range(folder):
    """Storing in float16 clamps a mask's -1e9 and flushes an epsilon to zero."""

    def attend(x, mask):
        unit = x / (tf.sqrt(tf.reduce_sum(x * x, -1, keepdims=True)) + 1e-12)
        return {"weights": tf.nn.softmax(x + (1 - mask) * -1e9), "unit": unit}

    path = serving(folder, attend, spec("x", None, 4), spec("mask", None, 4), supported_types=[tf.float16], **SMALLER)
    x = np.float32([[1, 2, 3, 4], [0, 0, 0, 0], [7e4, 1, 2, 3]])
    return Upload(path, calls(path, {"x": x, "mask": np.float32([[0, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 1]])}))


@probe
def free_sizes_through_pooling_and_back(folder):
    """Sizes that the file stores as 1, under strides, `same` padding and a resize."""
    layers, x = tf_keras.layers, tf_keras.Input((None, None, 2))
    small = layers.AveragePooling2D(3, 2, "same")(layers.Conv2D(3, 4, 3, "same")(x))
    model = tf_keras.Model(x, layers.Conv2DTranspose(1, 2, 3, "same")(layers.UpSampling2D(2, None, "bilinear")(small)))
    path = serving(folder, lambda x: {"y": model(x)}, spec("x", 1, None, None, 2), module=model)
    return Upload(path, calls(path, *({"x": noise(1, *size, 2)} for size in ((1, 1), (2, 37), (18, 7), (50, 49)))))


@probe(refused="mixes the examples")
def one_picture_scaled_by_its_own_peak(folder):
    """At batch 1, a maximum over all axes is each picture's own. It must not become the batch's."""
    path = serving(folder, lambda x: {"y": tf.minimum(x / tf.maximum(tf.reduce_max(x), 300.0), 1)}, spec("x", 1, 6))
    rows = np.float32([[1, 2, 3, 4, 5, 6], [900, 2, 3, 4, 5, 6]])
    return Upload(path, [row_by_row(path, "x", rows)], {"dynamic_batch": True})


@probe
def a_flag_and_a_temperature_in_the_signature(folder):
    """Scalar inputs, of which one chooses a branch."""

    def scores(x, temperature, is_training):
        return {"y": tf.cond(is_training, lambda: tf.nn.log_softmax(x / temperature), lambda: tf.nn.softmax(x))}

    path = serving(folder, scores, spec("x", None, 5), spec("temperature"), spec("is_training", dtype="bool"))
    rest = {"x": 30 * noise(2, 5), "temperature": np.array(0.05, np.float32)}
    return Upload(path, calls(path, *(rest | {"is_training": np.array(flag)} for flag in (False, True))))
