"""The TFLite sweep: the settings of the TensorFlow sweep, and those that only TFLite has."""

import fnmatch
from functools import partial
from itertools import product

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from tests.sweep import audio, cases
from tests.sweep.case import among, case, real, weights, whole
from tests.sweep.tflite_case import LiteCase
from tests.sweep.tflite_detection import post_processing
from tests.sweep.tflite_mediapipe import mediapipe
from tests.sweep.tflite_recurrent import recurrent
from tests.sweep.tflite_variables import variables

IMAGE, FREE_IMAGE, ROWS = real(-2, 9, 8, 16), real(-2, -9, -10, 16), real(-3, 48)

# LiteRT cannot run the first three. For the last, its built-in kernels give a finite result and XNNPACK infinity.
WITHOUT_A_REFERENCE = {"gaps-in-segment-sum", "empty-top-k", "keras2-group-norm", "multiply_no_nan-of-infinities"}
REFUSED = {"bucketize": "BUCKETIZE", "fake-quant-4-bits": "UINT4", "soft-nms": "NON_MAX_SUPPRESSION_V5"}
# Those of the TensorFlow sweep's settings that are also quantised throughout.
AS_INT8 = """
    conv2d-fixed-SAME-* conv2d-free-VALID-k[24]-* depthwise-free-SAME-* conv2d-grouped conv2d-after-pad conv1d-SAME
    wide-conv2d-k2-s5 deconv-fixed-*-k3-s2-less0 ???pool-fixed-SAME-k3-* ???pool-free-VALID-k2-s2 pad-CONSTANT
    pad-REFLECT pad-with-value depth-to-space resize-nearest-*-odd resize-bilinear-*-up
    abs exp sigmoid tanh rsqrt leaky_relu relu6 softmax log_softmax hard-swish gelu clip maximum squared_difference
    add-n where matmul-transposed-False-True reduce-sum-1 reduce-mean-1 reduce-max-1 global-pools l2-normalize
    slice-steps gather-rows gather-columns concat split stack-unstack transpose tile
"""


def _matching(patterns):
    return {name for pattern in patterns.split() for name in fnmatch.filter(cases.CASES, pattern)}


def borrowed():
    families = "windows arithmetic indexing detection edge_values control_flow keras_layers"
    chosen = [each for family in families.split() for each in cases.FAMILIES[family]]
    for each in (*chosen, *(each for each in audio.CASES if each.name in _matching(audio.IN_TFLITE))):
        if not (each.keras == "keras" or each.old_control_flow or each.name in WITHOUT_A_REFERENCE):
            yield LiteCase.of(each, refused=REFUSED.get(each.name))


def _dense(x):
    return x @ weights(48, 32) + weights(32)


# Each has over 1,024 weights, below which the converter leaves them in float.
LAYERS = [
    case("dense", _dense, ROWS),
    case("dense-without-bias", lambda x: tf.nn.relu(x @ weights(48, 32)), ROWS),
    case("dense-on-sequence", _dense, real(-2, -5, 48)),
    case("dense-after-flatten", lambda x: _dense(tf.reshape(x, [-1, 48])), real(2, 4, 4, 3)),
    case("shared-weights", lambda x, y: [_dense(x), _dense(y)], ROWS, ROWS),
    case("batched-weights", lambda x: x @ weights(2, 48, 16), real(2, 5, 48)),
    case("conv", lambda x: tf.nn.relu6(tf.nn.conv2d(x, weights(3, 3, 16, 8) / 8, 2, "SAME") + weights(8)), FREE_IMAGE),
    case("conv-dilated", lambda x: tf.nn.conv2d(x, weights(3, 3, 16, 8), 1, "VALID", dilations=2), IMAGE),
    case("depthwise", lambda x: tf.nn.depthwise_conv2d(x, weights(5, 5, 16, 3), [1] * 4, "SAME"), IMAGE),
    case("deconv", lambda x: tf.nn.conv2d_transpose(x, weights(3, 3, 8, 16), [2, 10, 8, 8], 2), real(2, 5, 4, 16)),
    case("embedding", lambda ids: tf.gather(weights(70, 16), ids), whole(-3, 5, within=(0, 69))),
]


def quantised():
    for storage, layer in product(("float16", "dynamic", "dynamic-per-tensor", "int8", "int8-per-tensor"), LAYERS):
        # LiteRT's hybrid depthwise kernel reads a scale for each channel, even where the file has only one.
        has_no_meaning = (storage, layer.name) == ("dynamic-per-tensor", "depthwise")
        yield LiteCase.of(layer, storage, refused="DEPTHWISE_CONV_2D" if has_no_meaning else None)
    for storage, layer in product(("int8-ends", "uint8-ends"), (LAYERS[0], LAYERS[6], cases.CASES["softmax"])):
        yield LiteCase.of(layer, storage)
    for name in sorted(_matching(AS_INT8)):
        yield LiteCase.of(cases.CASES[name], "int8")
    yield LiteCase.of(LAYERS[0], "int16", refused="INT16")


def _setting(option, value):
    """An edit that sets an option of every operator that has it."""

    def edit(model):
        having = [op.builtinOptions for op in model.subgraphs[0].operators if hasattr(op.builtinOptions, option)]
        assert having
        for options in having:
            setattr(options, option, value)

    return edit


def _flatten_in_dense(model):
    """Older converters leave the flattening to the dense layer."""
    main = model.subgraphs[0]
    names = [flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex) for operator in main.operators]
    dense, reshape = main.operators[names.index("FULLY_CONNECTED")], main.operators.pop(names.index("RESHAPE"))
    dense.inputs = [reshape.inputs[0], *dense.inputs[1:]]


def _label_weights_unsigned(model):
    """The first converters stored the same signed weights as uint8."""
    (weights,) = (tensor for tensor in model.subgraphs[0].tensors if tensor.type == schema.TensorType.INT8)
    weights.type = schema.TensorType.UINT8
    _setting("asymmetricQuantizeInputs", False)(model)


def _store_activations_unsigned(model):
    """The first converters quantised to uint8, for which LiteRT has kernels of their own."""
    for tensor in model.subgraphs[0].tensors:
        if tensor.type == schema.TensorType.INT8:
            tensor.type, tensor.quantization.zeroPoint = schema.TensorType.UINT8, tensor.quantization.zeroPoint + 128
            if (buffer := model.buffers[tensor.buffer]).data is not None:
                buffer.data = buffer.data ^ 128


def _as_embedding_lookup(model):
    (lookup,) = model.subgraphs[0].operators
    code = model.operatorCodes[lookup.opcodeIndex]
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.EMBEDDING_LOOKUP
    code.version, lookup.inputs, lookup.builtinOptions, lookup.builtinOptionsType = 1, lookup.inputs[::-1], None, 0


def options():
    pair, small = (real(-3, 7), real(-3, 7)), real(-2, 5, 6, 3)
    fusing = [
        case("add", tf.add, *pair),
        case("sub", tf.subtract, *pair),
        case("mul", tf.multiply, *pair),
        case("div", lambda x: 2 / (x + 0.25), pair[0]),
        case("dense", _dense, ROWS),
        case("conv", lambda x: tf.nn.conv2d(x, weights(2, 3, 3, 4), [2, 1], "SAME"), small),
        case("depthwise", lambda x: tf.nn.depthwise_conv2d(x, weights(3, 2, 3, 1), [1] * 4, "VALID"), small),
        case("deconv", lambda x: tf.nn.conv2d_transpose(x, weights(3, 3, 2, 3), [2, 6, 8, 2], 2), real(2, 3, 4, 3)),
        case("maxpool", partial(tf.nn.max_pool2d, ksize=2, strides=1, padding="SAME"), small),
        case("avgpool", partial(tf.nn.avg_pool2d, ksize=2, strides=2, padding="SAME"), small),
    ]
    for each, activation in product(fusing, ("RELU", "RELU6", "RELU_N1_TO_1")):
        edit = _setting("fusedActivationFunction", getattr(schema.ActivationFunctionType, activation))
        yield LiteCase.of(each, name=f"fused-{each.name}-{activation}", edit=edit)
    for storage in ("float", "int8"):
        clipped = case("dense-clipped", lambda x: tf.clip_by_value(_dense(x) / 8, -1, 1), ROWS)
        yield LiteCase.of(clipped, storage)
        yield LiteCase.of(case("prelu", lambda x: tf.nn.relu(x) - weights(3) * tf.nn.relu(-x), small), storage)
        yield LiteCase.of(LAYERS[3], storage, name=f"{storage}-dense-that-flattens", edit=_flatten_in_dense)
    yield LiteCase.of(case("softmax-with-beta", tf.nn.softmax, pair[0]), edit=_setting("beta", 0.4))
    yield LiteCase.of(LAYERS[0], "dynamic", name="dynamic-symmetric", edit=_setting("asymmetricQuantizeInputs", False))
    yield LiteCase.of(LAYERS[0], "dynamic-per-tensor", name="dynamic-labelled-uint8", edit=_label_weights_unsigned)
    for name in sorted(
        _matching("nearest-old-* nearest-centres-by-ratio conv2d-free-SAME-k3-s2-d1 avgpool-free-*-k3-s2")
    ):
        yield LiteCase.of(cases.CASES[name], "int8-per-tensor", name=f"uint8-{name}", edit=_store_activations_unsigned)
    yield LiteCase.of(case("input-as-output", lambda x: [x, x + 1], pair[0]))
    yield LiteCase.of(case("output-twice", lambda x: [y := x + 1, y], pair[0]))
    yield LiteCase.of(case("constant-output", lambda x: [x + 1, tf.constant(weights(3))], pair[0]))
    yield LiteCase.of(case("mask-of-infinity", lambda x: tf.nn.softmax(x + np.float32([[0], [-np.inf]])), real(2, 7)))
    lookup = case("embedding-lookup", partial(tf.gather, weights(70, 16)), whole(-5, within=(0, 69)))
    yield LiteCase.of(lookup, edit=_as_embedding_lookup)
    halves = among(np.arange(-6, 7) / 2, -3, 13)
    yield LiteCase.of(case("rounding-halves", lambda x: [tf.round(x), tf.cast(x, tf.int32), x // 1.0], halves))


def _attention(x):
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    normal = centred * tf.math.rsqrt(tf.reduce_mean(centred**2, -1, keepdims=True) + 1e-3)
    query, key, value = tf.split(normal @ weights(48, 96) / 4, 3, -1)
    return tf.nn.gelu(tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / 6) @ value) @ weights(32, 48) + x


def _mobile_block(x):
    wide = tf.nn.silu(tf.nn.conv2d(x, weights(1, 1, 16, 64) / 3, 1, "SAME") + weights(64))
    mixed = tf.nn.relu6(tf.nn.depthwise_conv2d(wide, weights(5, 5, 64, 1) / 3, [1, 2, 2, 1], "SAME"))
    gate = tf.sigmoid(tf.reduce_mean(mixed, [1, 2]) @ weights(64, 64) / 4)
    return tf.nn.conv2d(mixed * gate[:, None, None], weights(1, 1, 64, 16) / 4, 1, "SAME")


def _decoder(x, activation=tf.nn.leaky_relu):
    small = activation(tf.nn.conv2d(tf.nn.max_pool2d(x, 2, 2, "SAME"), weights(3, 3, 16, 8) / 6, 1, "SAME"))
    joined = tf.concat([tf.image.resize(small, tf.shape(x)[1:3], "nearest"), x], -1)
    return tf.nn.conv2d(joined, weights(3, 3, 24, 5) / 6, 1, "SAME")


def _recurrence(x):
    def step(time, state):
        return time + 1, tf.tanh(state @ weights(48, 48) / 8 + x[:, time])

    return tf.while_loop(lambda time, _: time < tf.shape(x)[1], step, (0, x[:, 0]))[1]


def _at_batch_one(model):
    """Older converters write no shape signatures, so the batch is 1 throughout."""
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors):
        tensor.shapeSignature = None


def networks():
    attention, recurrence = case("attention", _attention, real(-2, -5, 48)), case("loop", _recurrence, real(2, -5, 48))
    images = [case("mobile-block", _mobile_block, IMAGE), case("decoder", _decoder, FREE_IMAGE)]
    for storage, network in product(("float", "float16", "dynamic"), (attention, recurrence, *images)):
        yield LiteCase.of(network, storage)
    for storage in ("float", "dynamic", "int8"):
        yield LiteCase.of(images[0], storage, name=f"{storage}-without-shape-signatures", edit=_at_batch_one)
    # LiteRT's leaky ReLU rounds twice, and a layer after it would add those errors up. It has a setting of its own.
    yield LiteCase.of(case("decoder", partial(_decoder, activation=tf.nn.relu), FREE_IMAGE), "int8")


_FAMILIES = (options, quantised, networks, post_processing, recurrent, mediapipe, variables, borrowed)
FAMILIES = {family.__name__: list(family()) for family in _FAMILIES}
CASES = {each.name: each for members in FAMILIES.values() for each in members}
assert len(CASES) == sum(map(len, FAMILIES.values())), "two cases share a name"
