"""TensorFlow.js models. The expected values are TensorFlow's and Keras's, or follow the formulas of TensorFlow.js."""

import json
import os

import h5py
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf.json_format import MessageToDict

from modelkiln.cli.tf2onnx_flags import Tf2onnxFlags
from tests.conversion.keras_files import both, saved
from tests.conversion.tfjs_files import fuse, sixteenths, take_constants, write_graph, write_model, write_shards
from tests.support import assert_close, convert, noise

X, IMAGES = noise(5, 3), noise(2, 4, 4, 3)
KERNEL, BIAS, ALPHA = sixteenths(3, 3), sixteenths(3, seed=1), sixteenths(3, seed=2)
STEPS = {
    "Relu": tf.nn.relu,
    "Relu6": tf.nn.relu6,
    "Elu": tf.nn.elu,
    "Sigmoid": tf.sigmoid,
    "Tanh": tf.tanh,
    "LeakyRelu": lambda x: tf.nn.leaky_relu(x, 0.125),
    "Prelu": lambda x: tf.where(x > 0, x, x * ALPHA),
    "GeluExact": tf.nn.gelu,
    "GeluApproximate": lambda x: tf.nn.gelu(x, approximate=True),
}


def graph_of(build, shape=(None, 3), dtype=tf.float32):
    with tf.Graph().as_default() as graph:
        build(tf.compat.v1.placeholder(dtype, shape, "x"))
    return graph.as_graph_def()


def product():
    return graph_of(lambda x: tf.matmul(x, KERNEL) + BIAS)


def signature(*outputs):
    return {"inputs": {"rows": {"name": "x:0"}}, "outputs": {name.lower(): {"name": f"{name}:0"} for name in outputs}}


def test_every_fused_activation(tmp_path):
    def build(x):
        tf.constant(BIAS, name="bias"), tf.constant(ALPHA, name="alpha")
        for step in STEPS:
            tf.matmul(x, KERNEL, transpose_b=True, name=step)

    graph = graph_of(build)
    for step in STEPS:
        operands = ["bias", "alpha"][: 1 + (step == "Prelu")]
        fuse(graph.node, step, "_FusedMatMul", ["BiasAdd", step], *operands, leakyrelu_alpha=0.125)

    result = convert(write_graph(tmp_path / "upload", graph, "uint8", signature=signature(*STEPS))).passed()

    report, outputs = result.report, result.run(rows=X)
    assert (report.format, report.library, report.unused_files, report.warnings) == ("tf_graph", "tfjs", [], [])
    assert "TensorFlow.js" in report.validation.reference_changes[0]
    for step, function in STEPS.items():
        assert_close(outputs[step.lower()], function(X @ KERNEL.T + BIAS))


def test_fused_convolutions_and_a_bias_that_is_a_whole_picture(tmp_path):
    kernel, depthwise = sixteenths(3, 3, 3, 3), sixteenths(2, 2, 3, 1)

    def build(x):
        first = tf.nn.conv2d(x, kernel, 1, "SAME", name="first")
        second = tf.nn.depthwise_conv2d(first, depthwise, [1, 2, 2, 1], "VALID", name="second")
        tf.raw_ops.Mul(x=second, y=ALPHA, name="y")

    graph = graph_of(build, (None, 4, 4, 3))
    fuse(graph.node, "first", "_FusedConv2D", ["BiasAdd"], "x")
    fuse(graph.node, "second", "FusedDepthwiseConv2dNative", ["NoOp", "Elu"])
    graph.node[-1].op = "Prelu"
    del graph.node[-1].attr["T"]
    upload = write_graph(tmp_path / "upload", graph, "float16", userDefinedMetadata={"signature": signature("y")})

    first = tf.nn.conv2d(IMAGES, kernel, 1, "SAME") + IMAGES
    expected = STEPS["Prelu"](tf.nn.elu(tf.nn.depthwise_conv2d(first, depthwise, [1, 2, 2, 1], "VALID")))
    assert_close(convert(upload).passed().run(rows=IMAGES)["y"], expected, 1e-4)


def test_a_fused_operator_in_the_body_of_a_loop(tmp_path):
    def step(count, x):
        return count + 1, tf.matmul(x, KERNEL)

    loop = tf.function(lambda x: tf.while_loop(lambda count, _: count < 3, step, (0, x))[1], autograph=False)
    graph = graph_of(lambda x: tf.identity(loop(x), "y"))
    body = next(function for function in graph.library.function if "body" in function.signature.name)
    fuse(
        body.node_def,
        next(node.name for node in body.node_def if node.op == "MatMul"),
        "_FusedMatMul",
        ["NoOp", "Tanh"],
    )

    result = convert(write_graph(tmp_path / "upload", graph, "uint16", signature=signature("y"))).passed()

    assert_close(result.only_output(X), np.tanh(np.tanh(np.tanh(X @ KERNEL) @ KERNEL) @ KERNEL))


def test_a_table_that_the_initializer_fills(tmp_path):
    def look_up(x):
        table = tf.compat.v1.placeholder(tf.resource, (), "table")
        ids = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=x, default_value=np.int64(0))
        tf.where(tf.gather([False, True, True], ids), tf.gather(BIAS, ids), 9.0, name="y")

    with tf.Graph().as_default() as filling:
        table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64, name="made")
        tf.raw_ops.LookupTableImportV2(table_handle=table, keys=["a", "né"], values=np.array([1, 2]))
    graph, initializer, named = graph_of(look_up, [None], tf.string), filling.as_graph_def(), signature("y")
    weights = [*take_constants(graph), *take_constants(initializer)]
    named["inputs"]["table:0"] = {"name": "table:0", "resourceId": 7}
    made = {"outputs": {"made:0": {"name": "made:0", "resourceId": 7}}}
    parts = {"signature": named, "modelInitializer": MessageToDict(initializer), "initializerSignature": made}

    result = convert(write_model(tmp_path / "upload", MessageToDict(graph), weights, **parts)).passed()

    assert_close(result.only_output(np.array(["né", "?", "a"], object)), np.float32([BIAS[2], 9, BIAS[1]]))


def test_the_binary_graph_of_early_releases_is_never_read_as_zeros(tmp_path):
    graph, upload = graph_of(lambda x: tf.matmul(x, KERNEL) * 2), tmp_path / "upload"
    manifest = write_shards(upload, take_constants(graph))
    graph.node[-2].attr["value"].tensor.float_val.append(2)  # Those releases left single numbers in the graph too.
    (upload / "tensorflowjs_model.pb").write_bytes(graph.SerializeToString())
    convert(upload).failed("missing_files", "weights_manifest.json")

    (upload / "weights_manifest.json").write_text(json.dumps(manifest))

    assert_close(convert(upload).passed().only_output(X), X @ KERNEL * 2)


def test_strings_as_lists_of_bytes_and_types_as_numbers(tmp_path):
    graph = graph_of(lambda x: tf.nn.bias_add(x, BIAS))
    weights, topology = take_constants(graph), MessageToDict(graph, use_integers_for_enums=True)
    topology["node"][-1]["attr"]["data_format"]["s"] = list(b"NHWC")
    assert_close(convert(write_model(tmp_path / "upload", topology, weights)).passed().only_output(X), X + BIAS)


def with_path(path):
    def change(shard):
        model = shard.with_name("model.json")
        model.write_text(model.read_text().replace(shard.name, path))

    return change


@pytest.mark.parametrize(
    ("spoil", "code", "mention"),
    [
        (os.remove, "missing_files", "group1-shard1of1.bin"),
        (lambda shard: shard.rename(shard.with_name("group1-shard1of1 (1).bin")), "missing_files", "renamed"),
        (lambda shard: os.truncate(shard, 20), "corrupt_model", "20 bytes"),
        (lambda shard: os.truncate(shard, 40), "corrupt_model", "fewer weights"),
        (lambda shard: shard.write_text("version https://git-lfs.github.com/spec/v1"), "unrecognized_model", "lfs"),
        (lambda shard: os.truncate(shard.with_name("model.json"), 200), "corrupt_model", "model.json"),
        (with_path("../elsewhere.bin"), "unsafe_model", "outside the upload"),
    ],
)
def test_a_fault_in_the_files_is_named(tmp_path, spoil, code, mention):
    upload = write_graph(tmp_path / "upload", product())
    spoil(upload / "group1-shard1of1.bin")
    convert(upload).failed(code, mention)


def test_another_models_shard_is_never_taken_for_a_missing_one(tmp_path):
    write_graph(tmp_path / "upload/a", product())
    (write_graph(tmp_path / "upload/b", product()) / "group1-shard1of1.bin").unlink()
    convert(tmp_path / "upload", model="b").failed("missing_files", "group1-shard1of1.bin")


def test_the_flag_brings_the_shards_in_the_models_folder(tmp_path):
    upload = write_graph(tmp_path / "upload", product())
    (tmp_path / "other.bin").write_bytes(b"")
    with_path("../other.bin")(upload / "group1-shard1of1.bin")
    paths = Tf2onnxFlags(None, None, upload / "model.json").paths()
    assert [path.name for path in paths] == ["model.json", "group2-shard1of1.bin"]


def from_keras(keras, folder, *layers):
    """As the converter writes it: from an .h5 file, with the layers sorted by name and not in the model's order."""
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), *layers])
    model.set_weights([sixteenths(*each.shape, seed=seed) for seed, each in enumerate(model.get_weights())])
    with h5py.File(saved(model, folder)) as file:
        topology = {
            "keras_version": file.attrs["keras_version"],
            "model_config": json.loads(file.attrs["model_config"]),
        }
        groups = file["model_weights"].values()
        weights = [(name.removesuffix(":0"), each[name][()]) for each in groups for name in each.attrs["weight_names"]]
    return model, write_model(folder / "upload", topology, weights)


@both
def test_a_model_from_keras_gets_its_weights_by_name_and_keeps_its_meaning(keras, tmp_path):
    layers = keras.layers
    inner = keras.Sequential([layers.Dense(3, "tanh", name="b"), layers.Dense(3, name="a")])
    upsampling = layers.UpSampling2D(interpolation="bilinear", name="larger")
    model, upload = from_keras(keras, tmp_path, layers.Dense(3, name="c"), inner, upsampling)

    result = convert(upload).passed()

    assert (result.report.format, result.report.library) == ("keras", "tfjs")
    assert ["larger (UpSampling2D)" in warning for warning in result.report.warnings] == [True]
    assert_close(result.only_output(IMAGES), model(IMAGES))


def saved_by_tfjs(folder, shape, layers, weights):
    configs = [{"class_name": kind, "config": {"name": f"at_{n}", **config}} for n, (kind, config) in enumerate(layers)]
    configs[0]["config"] |= {"batch_input_shape": [None, *shape], "dtype": "float32"}
    topology = {"class_name": "Sequential", "config": {"name": "model", "layers": configs}}
    return write_model(folder / "upload", topology | {"keras_version": "tfjs-layers 4.22.0"}, weights.items())


def test_a_model_saved_by_tensorflow_js_keeps_its_meaning(tmp_path):
    kernel = sixteenths(3, 3, 3, 1)
    layers = [
        ("UpSampling2D", {"size": [2, 2], "data_format": "channels_last", "interpolation": "bilinear"}),
        ("DepthwiseConv2D", {"kernel_size": [3, 3], "dilation_rate": [2, 2], "use_bias": False}),
        ("Reshape", {"target_shape": [None, 3]}),
        ("Activation", {"activation": "gelu_new"}),
        ("Activation", {"activation": "hard_sigmoid"}),
    ]
    result = convert(saved_by_tfjs(tmp_path, (4, 4, 3), layers, {"at_1/depthwise_kernel": kernel})).passed()

    undilated = tf.nn.depthwise_conv2d(tf.compat.v1.image.resize_bilinear(IMAGES, (8, 8)), kernel, [1] * 4, "VALID")
    expected = np.clip(tf.nn.gelu(undilated, approximate=True) * 0.2 + 0.5, 0, 1).reshape(2, -1, 3)
    assert_close(result.only_output(IMAGES), expected)
    assert result.report.warnings == []


MASKED = ("Embedding", {"input_dim": 3, "output_dim": 3, "mask_zero": True})


def test_its_average_over_time_counts_the_padding(tmp_path):
    upload = saved_by_tfjs(tmp_path, [4], [MASKED, ("GlobalAveragePooling1D", {})], {"at_0/embeddings": KERNEL})
    ids = np.array([[1, 2, 0, 0]])
    assert_close(convert(upload).passed().only_output(ids.astype(np.float32)), KERNEL[ids].mean(1))


@pytest.mark.parametrize(
    ("layers", "code", "mention"),
    [
        ([MASKED, ("MaxPooling1D", {}), ("LSTM", {"units": 2})], "unsupported_op", "at_2 (LSTM)"),
        ([("OwnLayer", {})], "unsupported_op", "made in TensorFlow.js"),
        ([MASKED, ("Dense", {"units": 2})], "corrupt_model", "at_1/kernel"),
    ],
)
def test_what_keras_cannot_stand_in_for_is_named(tmp_path, layers, code, mention):
    convert(saved_by_tfjs(tmp_path, [4], layers, {"at_0/embeddings": KERNEL})).failed(code, mention)
