import importlib
import json
import zipfile

import h5py
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.conversion.keras_files import both, edit, layer, saved
from tests.support import assert_close, convert, noise

X = noise(3, 4)


def small(keras, **settings):
    layers = [keras.layers.Dense(5, name="hidden", **settings), keras.layers.Dense(2, "hard_sigmoid", name="head")]
    return keras.Sequential([keras.Input((4,), name="features"), *layers])


@both
@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_the_keras_that_wrote_a_file_reads_it_whatever_it_is_called(tmp_path, keras, name):
    model = small(keras)
    model.save(tmp_path / name)

    result = convert((tmp_path / name).rename(tmp_path / "权重.BIN")).passed()

    assert (result.report.format, result.names("inputs"), result.names("outputs")) == ("keras", ["features"], ["head"])
    assert_close(result.only_output(X), model(X))


@both
@pytest.mark.parametrize("is_functional", [False, True])
@pytest.mark.parametrize("weights", ["w.h5", "w.weights.h5"])
def test_an_architecture_and_its_weights_make_a_model_but_neither_does_alone(tmp_path, keras, weights, is_functional):
    model, upload = small(keras), tmp_path / "upload"
    model = keras.Model(model.inputs[0], model.outputs[0]) if is_functional else model
    upload.mkdir()
    (upload / "net.json").write_text("\ufeff" + model.to_json(indent=2), newline="\r\n")
    convert(upload).failed("missing_files", "weights")
    model.save_weights(upload / (weights if keras is tf_keras else "w.weights.h5"))

    assert_close(convert(upload).passed().only_output(X), model(X))

    (upload / "net.json").unlink()
    convert(upload).failed("missing_files", "only weights")


@both
def test_an_unzipped_keras_archive_converts(tmp_path, keras):
    model = small(keras)
    model.save(tmp_path / "model.keras")
    zipfile.ZipFile(tmp_path / "model.keras").extractall(tmp_path / "upload")
    assert_close(convert(tmp_path / "upload").passed().only_output(X), model(X))


def test_weights_of_another_model_are_refused(tmp_path):
    (tmp_path / "upload").mkdir()
    (tmp_path / "upload/net.json").write_text(small(tf_keras).to_json())
    tf_keras.Sequential([tf_keras.layers.Dense(9, input_shape=[4])]).save_weights(tmp_path / "upload/w.h5")
    convert(tmp_path / "upload").failed("corrupt_model", "belong together")


@both
@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_what_only_training_needs_may_be_the_authors_own(tmp_path, keras, name):
    class Sparsity(keras.regularizers.Regularizer):
        def __call__(self, weights):
            return tf.reduce_sum(weights)

        def get_config(self):
            return {}

    def dice(truth, prediction):
        return tf.reduce_mean(truth * prediction)

    model = small(keras, kernel_regularizer=Sparsity())
    model.compile("adam", dice, metrics=[dice])
    model.fit(X, X[:, :2], verbose=0)
    model.save(tmp_path / name)

    assert_close(convert(tmp_path / name).passed().only_output(X), model(X))


@both
def test_outputs_keep_their_layers_names_and_layers_can_be_cut_at(tmp_path, keras):
    x, extra = keras.Input((4,), name="x"), keras.Input((5,), name="extra")
    trunk = keras.layers.Dense(5, name="trunk")(x)
    zebra, ant = keras.layers.Dense(5, name="zebra")(trunk), keras.layers.Add(name="ant")([trunk, extra])
    model = keras.Model({"x": x, "extra": extra}, [zebra, ant])
    path, more = saved(model, tmp_path), noise(3, 5)

    results = convert(path).passed().run(x=X, extra=more)
    for name, expected in zip(("zebra", "ant"), model({"x": X, "extra": more}), strict=True):
        assert_close(results[name], expected)

    front, back = convert(path, outputs="trunk").passed(), convert(path, inputs="trunk", outputs="zebra").passed()
    assert (front.names("inputs"), back.names("inputs")) == (["x"], ["trunk"])
    assert_close(back.only_output(front.only_output(X)), results["zebra"])
    convert(path, outputs="zebr").failed("invalid_options", "zebra")
    convert(path, constants={"x": 1}).failed("invalid_options", "constants")


@both
def test_a_fixed_batch_is_freed(tmp_path, keras):
    model = keras.Sequential([keras.Input((3, 4), batch_size=2), keras.layers.GRU(2)])
    sequences = noise(2, 3, 4)
    assert_close(convert(saved(model, tmp_path)).passed().only_output(sequences[:1]), model(sequences)[:1])


@both
def test_dropout_that_was_wired_in_is_switched_off(tmp_path, keras):
    x = keras.Input((4,))
    result = convert(saved(keras.Model(x, keras.layers.Dropout(0.5)(x, training=True)), tmp_path)).passed()
    assert "training=True" in result.report.validation.reference_changes[0]
    assert_close(result.only_output(X), X)


@both
@pytest.mark.parametrize(("policy", "precision"), [("mixed_float16", 3e-3), ("mixed_bfloat16", 2e-2)])
def test_half_precision_gets_its_own_tolerance(tmp_path, keras, policy, precision):
    model = small(keras, dtype=policy)
    assert_close(convert(saved(model, tmp_path)).passed().only_output(X), model(X), precision)


@both
@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
@pytest.mark.parametrize("activation", [tf.nn.relu, tf.nn.leaky_relu, tf.nn.softmax])
def test_an_activation_may_be_tensorflows_own_function(tmp_path, keras, name, activation):
    model = small(keras, activation=activation)
    model.save(tmp_path / name)
    assert_close(convert(tmp_path / name).passed().only_output(X), model(X))


@both
def test_a_vocabulary_in_an_archive_converts(tmp_path, keras):
    lookup = keras.layers.StringLookup()
    lookup.adapt(["b", "a", "a"])
    keras.Sequential([keras.Input((2,), dtype="string"), lookup]).save(tmp_path / "model.keras")
    assert convert(tmp_path / "model.keras").passed().only_output(np.array([["b", "z"]], object)).tolist() == [[2, 0]]


def test_channels_first_converts_though_keras_2_cannot_run_it_here(tmp_path):
    def build(layout, shape):
        layers = [tf_keras.layers.Conv2D(3, 3, data_format=layout), tf_keras.layers.MaxPool2D(data_format=layout)]
        return tf_keras.Sequential([tf_keras.Input(shape), *layers])

    first, last, images = build("channels_first", (2, 8, 6)), build("channels_last", (8, 6, 2)), noise(2, 8, 6, 2)
    first.set_weights(last.get_weights())

    result = convert(saved(first, tmp_path)).passed()

    assert_close(result.only_output(images.transpose(0, 3, 1, 2).copy()).transpose(0, 2, 3, 1), last(images))


@both
def test_custom_layers_and_activations_are_all_named(tmp_path, keras):
    def change(layers):
        layer(layers, "hidden")["class_name"] = "GatedMixer"
        layer(layers, "head")["config"]["activation"] = "squash"

    convert(edit(saved(small(keras), tmp_path), change)).failed(
        "unsupported_op", "GatedMixer", "hidden", "squash", "export"
    )


@both
def test_an_operator_that_onnx_lacks_is_cut_off_by_layer_name(tmp_path, keras):
    layers = [keras.layers.Dense(3, name="scores"), keras.layers.Hashing(4, salt=1)]
    model = keras.Sequential([keras.Input((4,)), layers[0], keras.layers.Discretization([0.0], name="bins"), layers[1]])

    (cut,) = convert(saved(model, tmp_path)).failed("unsupported_op").error.details["suggested_options"]

    assert convert(tmp_path / "model.h5", **cut).passed().names("outputs") == ["bins"]


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("TFOpLambda", {"function": "io.gfile.makedirs"}),
        ("TFOpLambda", {"function": "io.write_file"}),
        ("TFSMLayer", {"filepath": "TRACE"}),
        ("StringLookup", {"vocabulary": "TRACE"}),
        ("Lambda", {"function": "makedirs", "function_type": "function", "module": "os"}),
        (
            "Dense",
            {"units": 5, "bias_quantizer": {"class_name": "makedirs", "config": {"name": "TRACE"}, "module": "os"}},
        ),
    ],
)
def test_a_layer_that_would_run_code_or_open_a_file_is_refused(tmp_path, class_name, config):
    trace = tmp_path / "trace"

    def change(layers):
        filled = json.loads(json.dumps(config).replace("TRACE", str(trace)))
        layer(layers, "hidden").update(class_name=class_name, config={"name": "hidden"} | filled)

    convert(edit(saved(small(tf_keras), tmp_path), change)).failed("unsafe_model")
    assert not trace.exists()


def test_weights_that_link_to_another_file_are_refused(tmp_path):
    path = saved(small(tf_keras), tmp_path)
    with h5py.File(path, "r+") as file:
        file["model_weights/hidden/more"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
    convert(path).failed("unsafe_model", "hidden/more")


@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_a_file_that_is_cut_short_is_corrupt(tmp_path, name):
    small(tf_keras).save(tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:5000])
    convert(tmp_path / name).failed("corrupt_model", name, "5,000 bytes")


@pytest.mark.parametrize("keras_name", ["tf_keras", "keras"])
def test_a_fixed_height_and_width_can_be_freed_unless_a_layer_depends_on_them(tmp_path, keras_name):
    keras = importlib.import_module(keras_name)
    layers = [keras.layers.Conv2D(2, 3, strides=2, padding="same"), keras.layers.UpSampling2D()]
    keras.Sequential([keras.Input((8, 8, 3), name="image"), *layers]).save(tmp_path / "free.h5")
    image = keras.Input((8, 8, 3), name="image")
    keras.Model(image, keras.layers.Dense(2)(keras.layers.Flatten()(image))).save(tmp_path / "fixed.h5")

    result = convert(tmp_path / "free.h5", inputs="image[batch,height,width,3]").passed()

    assert result.only_output(noise(2, 20, 13, 3)).shape == (2, 20, 14, 2)
    convert(tmp_path / "fixed.h5", inputs="image[1,9,9,3]").failed("invalid_options", "cannot become")
