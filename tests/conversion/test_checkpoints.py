import hashlib
import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

from tests.conversion.graphs import (
    cross_entropy,
    dense,
    initialise,
    network,
    new_graph,
    placeholder,
    save_checkpoint,
    train_on,
    v1,
    variable,
)
from tests.support import assert_close, convert, noise

X = noise(5, 4)


def classifier():
    x = placeholder(None, 4, name="x")
    logits = network(x)
    train_on(cross_entropy(logits))
    return x, tf.nn.softmax(logits, name="scores")


@pytest.fixture
def saved(tmp_path):
    with new_graph() as session:
        x, scores = classifier()
        return save_checkpoint(session, tmp_path), session.run(scores, {x: X})


@pytest.mark.parametrize("modern", [False, True])
def test_a_training_checkpoint_converts_with_no_options(tmp_path, modern):
    with new_graph(modern) as session:
        x, scores = classifier()
        upload, expected = save_checkpoint(session, tmp_path), session.run(scores, {x: X})

    result = convert(upload).passed()

    assert (result.report.format, result.names("inputs"), result.names("outputs")) == (
        "tf_checkpoint",
        ["x:0"],
        ["scores:0"],
    )
    assert result.report.validation.reference_changes == []
    assert_close(result.only_output(X), expected)


def test_the_frozen_graph_runs_by_itself_and_holds_no_training(saved):
    upload, expected = saved
    graph = v1.GraphDef.FromString((convert(upload).output / "frozen.pb").read_bytes())

    assert {node.op for node in graph.node} <= {
        "Placeholder",
        "Const",
        "Identity",
        "MatMul",
        "BiasAdd",
        "Relu",
        "Softmax",
    }
    with new_graph() as session:
        tf.import_graph_def(graph, name="")
        assert_close(session.run("scores:0", {"x:0": X}), expected)


@pytest.mark.parametrize(("opset", "ir_version"), [(11, 6), (13, 7), (None, 8), (19, 9), (21, 10), (24, 12)])
def test_the_result_has_the_opset_asked_for_and_the_lowest_ir_version_for_it(saved, opset, ir_version):
    model = convert(saved[0], opset=opset).passed().model
    assert ([(entry.domain, entry.version) for entry in model.opset_import], model.ir_version) == (
        [("", opset or 17)],
        ir_version,
    )


def test_the_result_says_where_it_came_from(saved):
    facts = {entry.key: entry.value for entry in convert(saved[0], opset=13).model.metadata_props}

    digest = hashlib.sha256((saved[0] / "model.ckpt.index").read_bytes()).hexdigest()
    assert json.loads(facts["modelkiln.sources"])["model.ckpt.index"] == digest
    assert json.loads(facts["modelkiln.options"]) == {"opset": 13}
    assert json.loads(facts["modelkiln.versions"])["tensorflow"] == tf.__version__


@pytest.mark.parametrize(
    ("asked", "shape"), [("x[1,4]", [1, 4]), ("x:0[8,4]", [8, 4]), (None, ["batch", 4]), ("x[n,4]", ["n", 4])]
)
def test_a_training_batch_baked_into_a_reshape_can_be_changed(tmp_path, asked, shape):
    with new_graph() as session:
        x = placeholder(5, 4, name="x")
        scores = tf.nn.softmax(network(tf.reshape(tf.reshape(x, [5, 2, 2])[:, ::-1], [5, 4])), name="scores")
        upload, expected = save_checkpoint(session, tmp_path), session.run(scores, {x: X})
    rows = np.arange(shape[0] if isinstance(shape[0], int) else 7) % 5

    result = convert(upload, inputs=asked).passed()

    assert (result.report.inputs[0].shape, result.report.outputs[0].shape) == (shape, [shape[0], 3])
    assert_close(result.only_output(X[rows]), expected[rows])


def test_a_model_that_mixes_rows_keeps_its_batch(tmp_path):
    with new_graph() as session:
        x = placeholder(5, 4, name="x")
        tf.nn.softmax(network(x - tf.reduce_max(x, 0)))
        upload = save_checkpoint(session, tmp_path)

    result = convert(upload).passed("batch_kept")
    assert (result.report.inputs[0].shape, "Left the batch at 5" in result.said) == ([5, 4], True)
    convert(upload, inputs="x[1,4]").failed("invalid_options", "own batch size of 5")
    convert(upload, dynamic_batch=True).failed("invalid_options", "own batch size of 5")


def test_device_pins_are_cleared(saved):
    upload, expected = saved
    meta = v1.MetaGraphDef.FromString((upload / "model.ckpt.meta").read_bytes())
    for node in meta.graph_def.node:
        node.device = "/job:worker/task:3/device:GPU:1"
    (upload / "model.ckpt.meta").write_bytes(meta.SerializeToString())

    assert_close(convert(upload).passed().only_output(X), expected)


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("with_saver", [False, True])
def test_a_graph_without_weights_takes_them_from_the_checkpoint(tmp_path, as_text, with_saver):
    with new_graph() as session:
        x, scores = classifier()
        saver = v1.train.Saver() if with_saver else None
        tf.io.write_graph(session.graph, str(tmp_path / "upload"), "graph.pb", as_text)
        upload, expected = (
            save_checkpoint(session, tmp_path, saver, write_meta_graph=False),
            session.run(scores, {x: X}),
        )

    result = convert(upload).passed()

    assert result.report.format == "tf_checkpoint"
    assert_close(result.only_output(X), expected)


def test_variables_are_read_under_the_keys_that_the_graphs_saver_uses(tmp_path):
    with new_graph() as session:
        x, first, second = placeholder(None, 4), variable("first", 4, 4), variable("second", 4, 4)
        y = tf.tanh(x @ first) @ second
        v1.train.Saver()  # Another saver in the same graph, which did not write the file.
        swapped = v1.train.Saver({"first": second, "second": first})
        upload, expected = save_checkpoint(session, tmp_path, swapped), session.run(y, {x: X})

    assert_close(convert(upload).passed().only_output(X), expected)


@pytest.mark.parametrize("version", [1, 2])
def test_a_sharded_checkpoint_with_a_partitioned_table_converts(tmp_path, version):
    ids = np.arange(12).reshape(4, 3)
    with new_graph() as session:
        x = placeholder(None, 3, dtype=tf.int64)
        table = v1.get_variable("table", [12, 2], partitioner=v1.fixed_size_partitioner(3))
        y = v1.nn.embedding_lookup(table, x)
        saver = v1.train.Saver(sharded=True, write_version=version)
        upload, expected = save_checkpoint(session, tmp_path, saver), session.run(y, {x: ids})

    assert_close(convert(upload).passed().only_output(ids), expected)


def test_moving_averages_are_mentioned_and_used_only_when_asked(tmp_path):
    with new_graph() as session:
        x = placeholder(None, 4)
        y, averages = dense(x, 2, "only"), tf.train.ExponentialMovingAverage(0.5)
        averages.apply(v1.trainable_variables())
        initialise(session)
        session.run([v1.assign(averages.average(weight), weight * 3) for weight in v1.trainable_variables()])
        upload, expected = save_checkpoint(session, tmp_path), session.run(y, {x: X})

    plain, averaged = convert(upload).passed(), convert(upload, moving_averages=True).passed()

    assert "moving_averages" in plain.said
    assert_close(plain.only_output(X), expected)
    assert_close(averaged.only_output(X), 3 * expected)
    assert "moving averages" in averaged.report.validation.reference_changes[0]


def test_the_latest_of_several_checkpoints_is_taken_unless_another_is_named(tmp_path):
    with new_graph() as session:
        x, step = placeholder(None, 4), v1.get_variable("step", initializer=0.0)
        tf.multiply(x, step, "y")
        saver = v1.train.Saver()
        for number in (90, 1000, 200):
            session.run(v1.assign(step, number))
            upload = save_checkpoint(session, tmp_path, saver, global_step=number, write_meta_graph=number == 90)

    def step_taken(**options):
        return convert(upload, **options).passed().only_output(np.ones((1, 4), np.float32))[0, 0]

    (upload / "checkpoint").write_text('model_checkpoint_path: "C:\\\\runs\\\\model.ckpt-200"\r\n')
    assert step_taken() == 200
    (upload / "checkpoint").write_text('model_checkpoint_path: "/gone/model.ckpt-7"\n')
    assert step_taken() == 1000
    assert "model.ckpt-1000 of 3" in convert(upload).said
    assert step_taken(checkpoint="model.ckpt-90.index") == 90
    convert(upload, checkpoint="model.ckpt-100").failed("invalid_options", "model.ckpt-1000")


@pytest.mark.parametrize("name", ["MODEL.CKPT", "模型 [最好]*", ""])
def test_a_checkpoint_may_have_any_name(saved, name):
    upload, expected = saved
    for path in upload.glob("model.ckpt.*"):
        ending = path.name.removeprefix("model.ckpt")
        path.rename(upload / (name + (ending.upper() if name.isupper() else ending)))

    assert_close(convert(upload).passed().only_output(X), expected)


@pytest.mark.parametrize("ending", [".index", ".data-00000-of-00001", ".meta"])
def test_a_missing_part_is_named(saved, ending):
    (saved[0] / f"model.ckpt{ending}").unlink()
    convert(saved[0]).failed("missing_files", ending)


@pytest.mark.parametrize("ending", [".index", ".data-00000-of-00001", ".meta"])
def test_a_part_that_is_cut_short_is_corrupt(saved, ending):
    path = saved[0] / f"model.ckpt{ending}"
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    convert(saved[0]).failed("corrupt_model", "model.ckpt")


@pytest.mark.parametrize("ending", [".index", ".data-00000-of-00001"])
def test_a_part_that_is_an_lfs_pointer_is_named(saved, ending):
    (saved[0] / f"model.ckpt{ending}").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    convert(saved[0]).failed("unrecognized_model", "LFS", ending)


def test_a_graph_from_another_model_is_refused(saved, tmp_path):
    with new_graph() as session:
        network(placeholder(None, 7))
        other = save_checkpoint(session, tmp_path / "other")
    shutil.copy(other / "model.ckpt.meta", saved[0])

    convert(saved[0]).failed("corrupt_model", "hidden/kernel", "different models")
