"""Input pipelines, cuts, state, and operators that cannot be converted or must not run."""

import numpy as np
import pytest
import tensorflow as tf

from tests.conversion.graphs import (
    constant,
    conv,
    cross_entropy,
    dense,
    frozen,
    network,
    new_graph,
    placeholder,
    save_checkpoint,
    save_frozen,
    train_on,
    v1,
    variable,
)
from tests.support import assert_close, convert, noise

X = noise(3, 4)
FEATURES = {"size": tf.io.FixedLenFeature([4], tf.float32), "label": tf.io.FixedLenFeature([], tf.int64)}


def from_queue():
    _, record = v1.TFRecordReader().read(v1.train.string_input_producer(["/gone/train.tfrecord"]))
    example = tf.io.parse_single_example(record, FEATURES)
    return v1.train.shuffle_batch([example["size"], example["label"]], 16, 99, 9)


def from_dataset():
    records = tf.data.TFRecordDataset(v1.placeholder(tf.string, [None])).map(
        lambda text: tf.io.parse_single_example(text, FEATURES)
    )
    example = v1.data.make_initializable_iterator(records.batch(16, drop_remainder=True)).get_next()
    return example["size"], example["label"]


def from_generator():
    examples = tf.data.Dataset.from_generator(lambda: iter(()), (tf.float32, tf.int64), ([None, 4], [None]))
    return v1.data.make_one_shot_iterator(examples).get_next()


def from_parser():
    example = tf.io.parse_example(
        v1.placeholder(tf.string, [None]), FEATURES | {"words": tf.io.VarLenFeature(tf.string)}
    )
    return example["size"], example["label"]


def from_a_default_that_reads_a_dataset():
    examples, labels = from_dataset()
    return v1.placeholder_with_default(examples, [None, 4], "way_in"), labels


@pytest.mark.parametrize(
    ("pipeline", "name"),
    [
        (from_queue, "shuffle_batch:0"),
        (from_dataset, "IteratorGetNext:1"),
        (from_generator, "IteratorGetNext:0"),
        (from_parser, "size"),
        (from_a_default_that_reads_a_dataset, "way_in:0"),
    ],
)
def test_an_input_pipeline_becomes_a_plain_input_with_a_free_batch(tmp_path, pipeline, name):
    with new_graph() as session:
        examples, labels = pipeline()
        logits = network(tf.reshape(examples, [examples.shape[0] or -1, 4]))
        train_on(cross_entropy(logits, labels))
        upload, expected = save_checkpoint(session, tmp_path), session.run(network(tf.constant(X)))

    result = convert(upload).passed()

    assert [(spec.name, spec.shape) for spec in result.report.inputs] == [(name, ["batch", 4])]
    assert_close(result.only_output(X), expected)


def recurrence(examples, size):
    def step(i, state):
        new_state = tf.tanh(dense(tf.concat([tf.gather(examples, [i], axis=1), state], 1), 3, "cell"))
        return i + 1, tf.where(examples[:, :1] > 0, new_state, tf.zeros([size, 3]))

    dense(tf.zeros([1, 4]), 3, "cell")
    return tf.reshape(tf.while_loop(lambda i, _: i < 4, step, (0, tf.zeros([size, 3])))[1], [size, 1, 3])


def enlargement(examples, size):
    image = tf.nn.conv2d_transpose(
        tf.reshape(examples, [size, 2, 2, 1]), variable("up", 3, 3, 2, 1), [size, 4, 4, 2], 2
    )
    return v1.image.resize_bilinear(image + tf.ones([size, 4, 4, 2]), [5, 5])


def appended_token(examples, size):
    return dense(tf.concat([examples, tf.tile(variable("token", 1, 2), [size, 1])], 1), 3, "head")


@pytest.mark.parametrize("model", [recurrence, enlargement, appended_token])
def test_a_pipelines_batch_is_freed_wherever_the_model_baked_it_in(tmp_path, model):
    with new_graph() as session:
        examples, rows = from_queue()[0], noise(16, 4)
        y = tf.identity(model(examples, 16), "y")
        upload, expected = save_checkpoint(session, tmp_path), session.run(y, {examples: rows})

    assert_close(convert(upload).passed().only_output(rows[:5]), expected[:5])


def test_an_inner_tensor_cuts_the_graph_and_what_is_cut_off_never_runs(tmp_path):
    trace = tmp_path / "written"
    with new_graph() as session:
        with tf.control_dependencies([tf.io.write_file(str(trace), "ran")]):
            decoded = tf.io.decode_raw(
                tf.io.read_file(placeholder(dtype=tf.string, name="path")), tf.float32, name="decoded"
            )
        path = save_frozen(session, tmp_path, tf.reshape(decoded, [-1, 4], "rows") * 2)

    convert(path).failed("unsafe_model", "ReadFile")
    assert_close(convert(path, inputs="rows").passed().only_output(X), X * 2)
    assert not trace.exists()


def test_a_side_effect_of_the_outputs_is_dropped_and_never_run(tmp_path):
    trace = tmp_path / "written"

    def build(x):
        with tf.control_dependencies([tf.io.write_file(str(trace), "ran")]):
            return x * 2

    result = convert(frozen(tmp_path, build, None, 4)).passed()

    assert not trace.exists()
    assert "were removed" in result.report.validation.reference_changes[0]
    assert_close(result.only_output(X), X * 2)


def test_a_side_effect_hidden_in_the_saver_is_never_run(tmp_path):
    trace = tmp_path / "written"
    with new_graph() as session:
        network(placeholder(None, 4))
        write = tf.io.write_file(str(trace), "ran")
        meta_path = save_checkpoint(session, tmp_path) / "model.ckpt.meta"
    meta = v1.MetaGraphDef.FromString(meta_path.read_bytes())
    next(node for node in meta.graph_def.node if node.name == "save/RestoreV2/tensor_names").input.append(
        f"^{write.name}"
    )
    meta_path.write_bytes(meta.SerializeToString())

    convert(meta_path.parent).passed()

    assert not trace.exists()


def test_a_call_into_python_is_unsafe_even_inside_a_loop(tmp_path):
    with new_graph(modern=True) as session:
        y = tf.map_fn(lambda row: tf.numpy_function(np.sort, [row], tf.float32), placeholder(None, 4))
        path = save_frozen(session, tmp_path, y)

    convert(path).failed("unsafe_model", "PyFunc")


def test_unsupported_operators_are_all_named_with_a_cut_that_works(tmp_path):
    with new_graph(modern=True) as session:
        audio = tf.audio.decode_wav(placeholder(dtype=tf.string), 1, 16).audio
        features = tf.reshape(audio, [-1, 4, 4]) @ constant(4, 4)
        path = save_frozen(
            session,
            tmp_path,
            tf.map_fn(lambda matrix: tf.linalg.svd(matrix, compute_uv=False), features)
            + tf.math.lgamma(features[:, 0]),
        )

    error = convert(path).failed("unsupported_op", "DecodeWav", "Svd", "in the body of map/while", "Lgamma").error

    (cut,) = error.details["suggested_options"]
    assert cut["inputs"] == ["DecodeWav:0"]
    convert(path, **cut).passed("batch_kept")


def test_an_operator_that_tensorflow_itself_lacks_is_named_and_can_be_cut_off(tmp_path):
    path = frozen(tmp_path, lambda x: tf.tanh(tf.abs(x, "custom")), None, 4)
    graph = v1.GraphDef.FromString(path.read_bytes())
    next(node for node in graph.node if node.name == "custom").op = "FarthestPointSample"
    path.write_bytes(graph.SerializeToString())

    convert(path).failed("unsupported_op", "FarthestPointSample")
    result = convert(path, inputs=[{"name": "custom", "shape": [-1, 4], "dtype": "float32"}]).passed()
    assert_close(result.only_output(X), np.tanh(X))


def test_an_opset_that_is_too_old_is_refused_with_one_that_would_do(tmp_path):
    path = frozen(tmp_path, lambda x: tf.bitwise.bitwise_and(x, 6), None, 4, dtype=tf.int32)

    assert convert(path, opset=13).failed("invalid_options", "BitwiseAnd").error.details["suggested_options"] == [
        {"opset": 18}
    ]
    assert convert(path).passed().report.opset == 18


def test_a_channels_first_graph_computes_what_its_channels_last_twin_does(tmp_path):
    def build(x, layout):
        y = tf.nn.conv2d(x, constant(3, 2, 2, 4), [2, 1], "SAME", layout)
        y = tf.nn.max_pool2d(tf.nn.bias_add(y, constant(4), layout), [2, 3], [1, 2], "SAME", layout)
        y = tf.nn.depthwise_conv2d(y, constant(2, 2, 4, 1), [1] * 4, "VALID", layout)
        size = [2, 1, 6, 6] if layout == "NCHW" else [2, 6, 6, 1]
        return tf.nn.conv2d_transpose(y, constant(3, 3, 1, 4), size, 2, "SAME", layout)

    images = noise(2, 8, 8, 2)
    result = convert(frozen(tmp_path, lambda x: build(x, "NCHW"), 2, 2, 8, 8)).passed()

    assert_close(result.only_output(images.transpose(0, 3, 1, 2).copy()).transpose(0, 2, 3, 1), build(images, "NHWC"))


def test_a_shape_that_was_never_written_down_comes_from_the_first_layer_or_is_asked_for(tmp_path):
    with new_graph() as session:
        path = save_frozen(
            session, tmp_path, tf.nn.conv2d(v1.placeholder(tf.float32) / 255, constant(3, 3, 2, 4), 1, "SAME")
        )
    assert convert(path).passed().report.inputs[0].shape[::3] == ["batch", 2]

    with new_graph() as session:
        path = save_frozen(session, tmp_path, tf.tanh(v1.placeholder(tf.float32, name="x")))
    convert(path).failed("needs_options", "x:0", "shape")
    assert convert(path, inputs="x[-1,7]").passed().report.outputs[0].shape == ["batch", 7]


def test_an_old_graph_has_its_input_shape_only_in_its_annotations(tmp_path):
    with new_graph() as session:
        tf.tanh(conv(placeholder(None, 6, 6, 2, name="x"), 3, "conv"))
        meta_path = save_checkpoint(session, tmp_path) / "model.ckpt.meta"
    meta = v1.MetaGraphDef.FromString(meta_path.read_bytes())
    meta.graph_def.versions.producer = 21
    nodes = {node.name: node for node in meta.graph_def.node}
    nodes["x"].attr["shape"].shape.ClearField("dim")
    nodes["Tanh"].attr["_output_shapes"].list.shape[0].dim[3].size = 99  # Stale, and fatal to an import.
    meta_path.write_bytes(meta.SerializeToString())

    result = convert(meta_path.parent).passed()

    assert (result.report.inputs[0].shape, result.report.outputs[0].shape) == (["batch", 6, 6, 2], ["batch", 6, 6, 3])
