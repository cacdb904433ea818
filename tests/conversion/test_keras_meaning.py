"""The original gets these changes too, so each is tested against values worked out by other means."""

import base64

import keras as keras3
import numpy as np
import pytest
import tf_keras
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkiln.conversion.sources.tensorflow.keras import bytecode
from tests.conversion.keras_files import masked_bidirectional, saved, written_by
from tests.support import assert_close, convert, noise

X = noise(3, 4) * 2
# `lambda x: -(x / 127.5 - 1) ** 2 + x * x` as each Python marshals it, up to the end of its constants.
COMPILED = {
    "2.7": "YwEAAAABAAAAAwAAAEMAAABzGQAAAHwAAGQBABVkAgAYZAMAEwt8AAB8AAAUF1MoBAAAAE5nAAAAAADgX0BpAQAAAGkCAAAA",
    "3.6": "4wEAAAAAAAAAAQAAAAMAAABDAAAAcxoAAAB8AGQBGwBkAhgAZAMTAAsAfAB8ABQAFwBTACkETucAAAAAAOBfQOkBAAAA6QIAAAA=",
    "3.8": "4wEAAAAAAAAAAAAAAAEAAAADAAAAQwAAAHMaAAAAfABkARsAZAIYAGQDEwALAHwAfAAUABcAUwApBE7nAAAAAADgX0DpAQAAAOkCAAAA",
    "3.11": "4wEAAAAAAAAAAAAAAAMAAAADAAAA8yYAAACXAHwAZAF6CwAAZAJ6CgAAZAN6CAAACwB8AHwAegUAAHoAAABTACkETucAAAAAAOBf"
    "QOkBAAAA6QIAAAA=",
    "3.13": "4wEAAAAAAAAAAAAAAAMAAAADAAAA8yQAAACVAFUAUwEtCwAAUwItCgAAUwMtCAAAKgBYAC0FAAAtAAAAJAApBE7nAAAAAADgX0Dp"
    "AQAAAOkCAAAA",
}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def result_of(tmp_path, version, x, *layers, **writer):
    return convert(written_by(version, tmp_path, x.shape[1:], *layers, **writer)).passed().only_output(x)


@pytest.mark.parametrize(
    ("version", "expected"),
    [("2.2.4", [0, 2, 4, 4]), ("2.3.1", [0, 2, 4, 4]), ("2.2.4-tf", [0, 1, 3, 4]), ("2.4.0", [0, 1, 3, 4])],
)
def test_bilinear_upsampling_means_what_it_meant_to_the_writer(tmp_path, version, expected):
    upsampling = ("UpSampling2D", {"size": [1, 2], "interpolation": "bilinear", "data_format": "channels_last"})
    assert result_of(tmp_path, version, np.float32([[[[0], [4]]]]), upsampling).ravel().tolist() == expected


def test_hard_sigmoid_has_its_old_slope_in_an_old_file(tmp_path):
    assert_close(
        result_of(tmp_path, "2.2.4", X, ("Activation", {"activation": "hard_sigmoid"})), np.clip(0.2 * X + 0.5, 0, 1)
    )


def test_a_gru_from_before_reset_after_resets_before(tmp_path):
    x, kernel, recurrent, bias = noise(1, 2, 1), noise(1, 3), noise(1, 3, seed=1), noise(3, seed=2)
    state = 0
    for step in x[0, :, 0]:
        update, reset = sigmoid(step * kernel[0, :2] + state * recurrent[0, :2] + bias[:2])
        state = update * state + (1 - update) * np.tanh(step * kernel[0, 2] + reset * state * recurrent[0, 2] + bias[2])

    gru = ("GRU", {"units": 1, "recurrent_activation": "sigmoid"}, kernel, recurrent, bias)
    assert_close(result_of(tmp_path, "2.0.8", x, gru), np.float32([[state]]))


def test_a_cudnn_lstm_runs_as_an_ordinary_one_with_its_two_biases_added(tmp_path):
    x, kernel, bias = noise(1, 1, 1), noise(1, 4), noise(8, seed=1)
    enter, _, candidate, leave = x[0, 0] * kernel[0] + bias[:4] + bias[4:]

    result = result_of(tmp_path, "2.2.4", x, ("CuDNNLSTM", {"units": 1}, kernel, noise(1, 4), bias))

    assert_close(result, np.float32([[sigmoid(leave) * np.tanh(sigmoid(enter) * np.tanh(candidate))]]))


def test_a_bidirectional_layer_of_standalone_keras_repeats_its_output_at_a_masked_step(tmp_path):
    (model, path), ids = masked_bidirectional(tmp_path), np.float32([[1, 0, 2]])
    expected = model(ids).numpy()
    expected[0, 1] = expected[0, 0, 0], expected[0, 2, 1]

    assert_close(convert(path).passed().only_output(ids), expected)


def keras_1_convolution(**changes):
    config = {
        "nb_filter": 1,
        "nb_row": 1,
        "nb_col": 2,
        "border_mode": "valid",
        "subsample": [1, 1],
        "dim_ordering": "tf",
    }
    config |= {"activation": "linear", "bias": True, "init": "glorot_uniform", "W_regularizer": None} | changes
    return "Convolution2D", config, np.float32([1, 10]).reshape(1, 2, 1, 1), np.float32([0.5])


def test_a_keras_1_model_converts(tmp_path):
    layers = [
        keras_1_convolution(),
        ("Dropout", {"p": 0.5}),
        (
            "BatchNormalization",
            {"mode": 0, "axis": -1, "epsilon": 1.0, "momentum": 0.9},
            *np.float32([[2], [1], [0.5], [3]]),
        ),
        ("Flatten", {}),
        ("Dense", {"output_dim": 1, "input_dim": 2, "activation": "relu", "bias": False}, np.float32([[1], [100]])),
    ]
    result = convert(written_by("1.2.1", tmp_path, [1, 3, 1], *layers)).passed()

    assert result.names("inputs") == ["convolution2d_input_1"]
    assert_close(result.only_output(np.float32([1, 2, 3]).reshape(1, 1, 3, 1)), np.float32([[22 + 100 * 33]]))


def test_a_keras_1_lstm_has_its_gates_in_another_order(tmp_path):
    x, (enter, candidate, forget, leave) = np.float32([[[1]]]), (0.5, 2, 3, -1)
    weights = [np.float32(part) for gate in (enter, candidate, forget, leave) for part in ([[gate]], [[0]], [0])]
    config = {"output_dim": 1, "activation": "tanh", "inner_activation": "hard_sigmoid", "consume_less": "cpu"}

    result = result_of(tmp_path, "1.2.2", x, ("LSTM", config | {"dropout_W": 0.0, "forget_bias_init": "one"}, *weights))

    assert_close(result, np.float32([[0.3 * np.tanh(0.6 * np.tanh(2))]]))


def test_theano_flips_its_kernels(tmp_path):
    x = np.float32([1, 2, 3]).reshape(1, 1, 3, 1)
    assert result_of(tmp_path, "1.2.2", x, keras_1_convolution(), backend="theano").ravel().tolist() == [12.5, 23.5]

    padded = written_by("1.2.2", tmp_path, [1, 3, 1], keras_1_convolution(border_mode="same"), backend="theano")
    convert(padded).failed("unsupported_op", "Theano")


def test_a_name_that_the_writer_did_not_have_is_the_authors_own(tmp_path):
    convert(written_by("2.2.4", tmp_path, [4], ("LayerNormalization", {}))).failed(
        "unsupported_op", "LayerNormalization"
    )
    assert (
        "came from elsewhere"
        in convert(written_by("2.2.4", tmp_path, [4], ("Activation", {"activation": "gelu"}))).passed().said
    )


@pytest.mark.parametrize("python", COMPILED)
def test_arithmetic_is_read_from_the_bytecode_of_any_python(tmp_path, python):
    result = result_of(tmp_path, "2.2.4", X, ("Lambda", {"function": [COMPILED[python], None, None]}))
    assert_close(result, -((X / 127.5 - 1) ** 2) + X * X)


def test_early_keras_stored_bytecode_as_raw_text():
    code = base64.b64decode(COMPILED["2.7"]).decode("raw_unicode_escape")
    assert bytecode.spelled(bytecode.read_arithmetic(code)) == "(-(((x / 127.5) - 1) ** 2)) + (x * x)"


def normalise(x):
    """With a docstring and a variable."""
    scaled = x / 255.0
    scaled -= 0.5
    return scaled * 2


@pytest.mark.parametrize("keras", [tf_keras, keras3], ids=["keras2", "keras3"])
@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_an_arithmetic_lambda_converts_from_any_kind_of_file(tmp_path, keras, name):
    keras.Sequential([keras.Input((4,)), keras.layers.Lambda(lambda x: x / 127.5 - 1)]).save(tmp_path / name)

    result = convert(tmp_path / name).passed()

    assert "(x / 127.5) - 1" in result.report.validation.reference_changes[0]
    assert_close(result.only_output(X), X / 127.5 - 1)


def test_a_function_of_several_lines_is_read_too(tmp_path):
    model = tf_keras.Sequential([tf_keras.Input(4), tf_keras.layers.Lambda(normalise)])
    assert_close(convert(saved(model, tmp_path)).passed().only_output(X), normalise(X))


def test_any_other_lambda_is_refused_by_name_and_not_run(tmp_path):
    trace = str(tmp_path / "trace")
    model = tf_keras.Sequential(
        [tf_keras.Input(4), tf_keras.layers.Lambda(lambda x: __import__("os").mkdir(trace) or x, name="prepare")]
    )
    path = saved(model, tmp_path)
    (tmp_path / "trace").rmdir()

    convert(path).failed("unsafe_model", "prepare", "Lambda", "model.export")
    assert not (tmp_path / "trace").exists()


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(st.sampled_from(list(COMPILED.values())), st.integers(0, 200), st.binary(max_size=3))
def test_damaged_bytecode_is_refused_or_still_plain_arithmetic(encoded, position, damage):
    code = base64.b64decode(encoded)
    damaged = code[: position % len(code)] + damage + code[position % len(code) + len(damage) :]
    expression = bytecode.read_arithmetic(base64.b64encode(damaged).decode())
    assert expression is None or set(bytecode.spelled(expression)) <= set("x0123456789.e+-*/() naif")


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("mish", lambda x: x * np.tanh(np.log1p(np.exp(x)))),
        ("gelu", lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))),
        ("lisht", lambda x: x * np.tanh(x)),
        ("tanhshrink", lambda x: x - np.tanh(x)),
        ("softshrink", lambda x: np.sign(x) * np.maximum(np.abs(x) - 0.5, 0)),
        ("hardshrink", lambda x: np.where(np.abs(x) > 0.5, x, 0)),
        ("rrelu", lambda x: np.where(x >= 0, x, x * 11 / 48)),
        ("snake", lambda x: x + (1 - np.cos(2 * x)) / 2),
    ],
)
def test_the_activations_of_tensorflow_addons(tmp_path, name, formula):
    assert_close(result_of(tmp_path, "2.6.0", X, ("Activation", {"activation": f"Addons>{name}"})), formula(X))


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-3)


IMAGES, GAMMA, BETA = noise(2, 4, 6, 4), noise(4, seed=1), noise(4, seed=2)
LAST = {"data_format": "channels_last"}


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (
            ("InstanceNormalization", {"groups": 4, "axis": -1}, GAMMA, BETA),
            standardised(IMAGES, (1, 2)) * GAMMA + BETA,
        ),
        (
            ("GroupNormalization", {"groups": 2}, GAMMA, BETA),
            standardised(IMAGES.reshape(2, 24, 2, 2), (1, 3)).reshape(IMAGES.shape) * GAMMA + BETA,
        ),
        (("Maxout", {"num_units": 2, "axis": -1}), np.maximum(IMAGES[..., :2], IMAGES[..., 2:])),
        (("AdaptiveAveragePooling2D", {"output_size": [2, 3], **LAST}), IMAGES.reshape(2, 2, 2, 3, 2, 4).mean((2, 4))),
        (("AdaptiveMaxPooling2D", {"output_size": [1, 2], **LAST}), IMAGES.reshape(2, 1, 4, 2, 3, 4).max((2, 4))),
        (("Snake", {}, np.float32(3)), IMAGES + np.sin(3 * IMAGES) ** 2 / 3),
        (("GELU", {"approximate": False}), tf_keras.activations.gelu(IMAGES)),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_the_layers_of_tensorflow_addons(tmp_path, layer, expected):
    assert_close(result_of(tmp_path, "2.6.0", IMAGES, (f"Addons>{layer[0]}", *layer[1:])), expected)
