"""Keras layers, in both Keras 2 and Keras 3."""

import numpy as np

from tests.sweep.case import Input, case, real

IMAGE, FREE_IMAGE, SEQUENCE = real(-2, 9, 8, 4), real(-2, -9, -10, 4), real(-3, -7, 4)


def _padded_ids(random, shape):
    ids = random.integers(1, 9, shape)
    ids[0, -3:] = ids[1, :2] = ids[2, 2:4] = ids[3] = 0
    return ids


IDS = Input((-5, -7), "int32", make=_padded_ids)
PADDED = Input(
    (-5, -7, 4),
    make=lambda random, shape: random.standard_normal(shape) * np.sign(_padded_ids(random, shape[:2]))[..., None],
)

# A name, the input, and the layers in order as (class, arguments, keywords).
CHAINS = [
    ("dense-on-sequence", SEQUENCE, ("Dense", [3], {"activation": "gelu"})),
    ("conv1d-causal", SEQUENCE, ("Conv1D", [3, 3], {"padding": "causal", "dilation_rate": 2})),
    ("conv1d-transposed", SEQUENCE, ("Conv1DTranspose", [3, 3], {"strides": 2, "padding": "same"})),
    ("separable1d", SEQUENCE, ("SeparableConv1D", [3, 3], {"padding": "same"})),
    ("separable2d", FREE_IMAGE, ("SeparableConv2D", [3, 3], {"strides": 2, "padding": "same", "depth_multiplier": 2})),
    ("conv2d-dilated", FREE_IMAGE, ("Conv2D", [3, 3], {"padding": "same", "dilation_rate": 2})),
    ("conv2d-grouped", IMAGE, ("Conv2D", [4, 3], {"groups": 2})),
    ("deconv-output-padding", FREE_IMAGE, ("Conv2DTranspose", [2, 3], {"strides": 2, "output_padding": 1})),
    ("deconv-wide-stride", FREE_IMAGE, ("Conv2DTranspose", [2, 1], {"strides": 2, "padding": "same"})),
    ("deconv3d", real(-2, 3, 4, 3, 2), ("Conv3DTranspose", [2, 3], {"strides": 2, "padding": "same"})),
    ("upsampling-nearest", FREE_IMAGE, ("UpSampling2D", [(2, 3)], {})),
    ("upsampling-bilinear", FREE_IMAGE, ("UpSampling2D", [], {"interpolation": "bilinear"})),
    ("upsampling-bicubic", FREE_IMAGE, ("UpSampling2D", [], {"interpolation": "bicubic"})),
    ("upsampling1d", real(-2, 5, 3), ("UpSampling1D", [3], {})),
    ("crop-and-pad", FREE_IMAGE, ("Cropping2D", [((1, 0), (2, 1))], {}), ("ZeroPadding2D", [((0, 2), (1, 1))], {})),
    (
        "preprocessing",
        FREE_IMAGE,
        ("Resizing", [12, 7], {}),
        ("CenterCrop", [6, 5], {}),
        ("Rescaling", [1 / 127.5, -1], {}),
    ),
    ("batch-norm", IMAGE, ("Conv2D", [3, 1], {}), ("BatchNormalization", [], {}), ("ReLU", [6.0], {})),
    ("batch-norm-on-sequence", SEQUENCE, ("BatchNormalization", [], {"scale": False})),
    ("layer-norm", SEQUENCE, ("LayerNormalization", [], {})),
    ("layer-norm-tiny-epsilon", SEQUENCE, ("LayerNormalization", [], {"epsilon": 1e-12})),
    ("layer-norm-two-axes", IMAGE, ("LayerNormalization", [], {"axis": [1, 2]})),
    ("group-norm", FREE_IMAGE, ("GroupNormalization", [2], {})),
    ("prelu", IMAGE, ("PReLU", [], {"shared_axes": [1, 2]})),
    ("relu-with-threshold", IMAGE, ("ReLU", [4.0, 0.1, 0.5], {})),
    ("hard-sigmoid", IMAGE, ("Activation", ["hard_sigmoid"], {})),
    ("mish", IMAGE, ("Activation", ["mish"], {})),
    ("permute-flatten", IMAGE, ("Permute", [(3, 1, 2)], {}), ("Flatten", [], {}), ("RepeatVector", [2], {})),
    ("simple-rnn", SEQUENCE, ("SimpleRNN", [3], {"return_sequences": True})),
    ("lstm", SEQUENCE, ("LSTM", [3], {})),
    ("lstm-with-state", SEQUENCE, ("LSTM", [3], {"return_sequences": True, "return_state": True})),
    ("lstm-backwards", SEQUENCE, ("LSTM", [3], {"return_sequences": True, "go_backwards": True})),
    ("lstm-hard-sigmoid", SEQUENCE, ("LSTM", [3], {"recurrent_activation": "hard_sigmoid"})),
    ("lstm-relu-no-bias", real(-3, 4, 4, within=(-1, 1)), ("LSTM", [3], {"activation": "relu", "use_bias": False})),
    ("lstm-with-dropout", SEQUENCE, ("LSTM", [3], {"dropout": 0.2, "recurrent_dropout": 0.2})),
    ("lstm-unrolled", real(-3, 3, 4), ("LSTM", [3], {"unroll": True})),
    ("gru", SEQUENCE, ("GRU", [3], {"return_sequences": True})),
    ("gru-reset-before", SEQUENCE, ("GRU", [3], {"reset_after": False})),
    ("gru-backwards", SEQUENCE, ("GRU", [3], {"go_backwards": True})),
    ("conv-lstm", real(-2, 3, 5, 5, 2), ("ConvLSTM2D", [2, 3], {"padding": "same"})),
    ("masked-lstm", IDS, ("Embedding", [9, 4], {"mask_zero": True}), ("LSTM", [3], {"return_sequences": True})),
    ("masked-lstm-last", IDS, ("Embedding", [9, 4], {"mask_zero": True}), ("LSTM", [3], {})),
    ("masked-gru", PADDED, ("Masking", [], {}), ("GRU", [3], {"return_sequences": True})),
    ("masked-rnn-backwards", PADDED, ("Masking", [], {}), ("SimpleRNN", [3], {"go_backwards": True})),
    ("embedding-pooled", IDS, ("Embedding", [9, 4], {}), ("GlobalAveragePooling1D", [], {})),
    ("integer-lookup", IDS, ("IntegerLookup", [], {"vocabulary": [7, 3, 5]}), ("Embedding", [4, 2], {})),
]


def _chain(layers):
    def build(keras, x):
        for kind, arguments, keywords in layers:
            x = getattr(keras.layers, kind)(*arguments, **keywords)(x)
        return x

    return build


def _bidirectional(kind, masked, **keywords):
    def build(keras, x):
        x = keras.layers.Masking()(x) if masked else x
        return keras.layers.Bidirectional(getattr(keras.layers, kind)(3, **keywords))(x)

    return build


def _attention(**call):
    return lambda keras, x: keras.layers.MultiHeadAttention(2, 3)(x, x, **call)


OTHERS = [
    ("bidirectional-lstm", SEQUENCE, _bidirectional("LSTM", False, return_sequences=True)),
    ("bidirectional-gru-last", SEQUENCE, _bidirectional("GRU", False)),
    ("bidirectional-masked", PADDED, _bidirectional("LSTM", True, return_sequences=True)),
    (
        "time-distributed",
        real(-2, 3, 6, 6, 2),
        lambda keras, x: keras.layers.TimeDistributed(keras.layers.Conv2D(2, 3))(x),
    ),
    ("attention", SEQUENCE, _attention()),
    ("attention-causal", SEQUENCE, _attention(use_causal_mask=True)),
    ("additive-attention", SEQUENCE, lambda keras, x: keras.layers.AdditiveAttention()([x, x])),
    ("cosine", real(-3, 4), lambda keras, x: keras.layers.Dot(1, normalize=True)([x, keras.layers.Dense(4)(x)])),
]

CASES = [
    case(f"{label}-{name}", build, spec, keras=module)
    for label, module in (("keras2", "tf_keras"), ("keras3", "keras"))
    for name, spec, build in [*((name, spec, _chain(layers)) for name, spec, *layers in CHAINS), *OTHERS]
]
