import shutil
from importlib import import_module

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.conversion.graphs import initialise, network, new_graph, placeholder, v1
from tests.support import assert_close, convert, noise

X = noise(3, 4)
ROWS = tf.TensorSpec([None, 4], name="rows")


class Scaler(tf.Module):
    def __init__(self, factor=2.0):
        self.factors = {"by/name.a": tf.Variable(np.full(4, factor, np.float32))}
        self.offset = tf.constant(1.0)

    @tf.function(input_signature=[ROWS])
    def encode(self, rows):
        return {"scaled": rows * self.factors["by/name.a"] + self.offset, "negated": -rows}


def save(module, folder, **signatures):
    tf.saved_model.save(module, str(folder / "saved"), signatures=signatures)
    return folder / "saved"


@pytest.fixture
def saved(tmp_path):
    module = Scaler()
    return save(module, tmp_path, serving_default=module.encode, other=module.encode)


def test_the_default_signature_wins_and_gives_the_names(saved):
    result = convert(saved).passed()

    assert (result.report.format, result.names("inputs")) == ("tf_saved_model", ["rows"])
    assert_close(result.run(X)["scaled"], X * 2 + 1)
    assert_close(result.run(X)["negated"], -X)
    assert convert(saved, outputs="scaled", inputs="rows[2,4]").passed().names("outputs") == ["scaled"]


def test_several_signatures_without_a_default_need_a_choice(tmp_path):
    module = Scaler()
    upload = save(module, tmp_path, encode=module.encode, embed=module.encode)

    suggestions = convert(upload).failed("needs_options").error.details["suggested_options"]

    assert suggestions == [{"signature": "embed"}, {"signature": "encode"}]
    convert(upload, **suggestions[1]).passed()
    convert(upload, signature="encod").failed("invalid_options", "encode")
    assert convert(upload, step="inspect").outcome.inspection.signatures == ["embed", "encode"]


def test_without_a_signature_the_one_traced_function_is_taken(tmp_path):
    result = convert(save(Scaler(), tmp_path)).passed()
    assert "traced function encode" in result.said
    assert_close(result.run(rows=X)["scaled"], X * 2 + 1)


def test_without_a_signature_a_keras_model_is_called_for_inference(tmp_path):
    model = tf_keras.Sequential([tf_keras.Input(4), tf_keras.layers.Dense(3), tf_keras.layers.Dropout(0.5)])
    model.save(tmp_path / "saved", signatures={})
    assert_close(convert(tmp_path / "saved").passed().only_output(X), model(X))


def test_with_nothing_traced_the_error_says_how_to_save(tmp_path):
    module = tf.Module()
    module.weight = tf.Variable(1.0)
    module.f = tf.function(lambda x: x)
    (tmp_path / "saved").mkdir()
    convert(save(module, tmp_path)).failed("missing_files", "signatures=")


def test_flattened_folders_are_put_together_again(saved):
    for path in (saved / "variables").iterdir():
        shutil.move(path, saved)
    assert_close(convert(saved).passed().run(X)["scaled"], X * 2 + 1)


def test_missing_variables_are_named(saved):
    shutil.rmtree(saved / "variables")
    convert(saved).failed("missing_files", "variables.index")


def test_the_highest_version_is_taken(tmp_path):
    for version in (9, 10):
        module = Scaler(version)
        tf.saved_model.save(module, str(tmp_path / "models" / str(version)), signatures=module.encode)

    assert_close(convert(tmp_path / "models").passed().run(X)["scaled"], X * 10 + 1)
    assert_close(convert(tmp_path / "models", model="9").passed().run(X)["scaled"], X * 9 + 1)


def test_a_tensorflow_1_export_with_a_parser_takes_its_features_as_inputs(tmp_path):
    with new_graph() as session:
        text = placeholder(None, dtype=tf.string)
        features = tf.io.parse_example(text, {"size": tf.io.FixedLenFeature([4], tf.float32)})
        scores = tf.nn.softmax(network(features["size"]))
        initialise(session)
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"examples": text}, {"scores": scores})
        expected = session.run(scores, {features["size"]: X})

    assert_close(convert(tmp_path / "saved").passed().run(size=X)["scores"], expected)


@pytest.mark.parametrize("writer", ["tf_keras", "keras"])
def test_a_recurrent_keras_model_converts_from_its_export(tmp_path, writer):
    keras = import_module(writer)
    layers = [keras.layers.Embedding(9, 4, mask_zero=True), keras.layers.LSTM(3), keras.layers.Dropout(0.5)]
    model, ids = keras.Sequential([keras.Input((None,), dtype="int32"), *layers]), np.array([[3, 0, 8, 0]], np.int32)
    model.export(str(tmp_path / "saved"))

    assert_close(convert(tmp_path / "saved").passed().only_output(ids), model(ids))


def function_model(folder, function, *specs, **held):
    module = tf.Module()
    for name, value in held.items():
        setattr(module, name, value)
    return save(module, folder, serving_default=tf.function(function, input_signature=specs).get_concrete_function())


def test_a_training_argument_and_wired_in_dropout_are_both_switched_off(tmp_path):
    def call(rows, training):
        return tf.nn.dropout(tf.cond(training, lambda: tf.nn.dropout(rows, 0.5), lambda: rows), 0.2) * 2

    result = convert(function_model(tmp_path, call, ROWS, tf.TensorSpec([], tf.bool, "mode"))).passed()

    assert "Fixed mode at False" in result.said
    assert_close(result.only_output(X), X * 2)


def test_variables_that_are_used_inside_loops_and_branches_are_frozen(tmp_path):
    table = tf.Variable(noise(3, 4))

    def call(rows):
        def step(i, total):
            return i + 1, total + tf.cond(i > 0, lambda: tf.gather(table, i), lambda: table[0] * 2)

        return tf.while_loop(lambda i, _: i < 3, step, (0, rows))[1]

    assert_close(convert(function_model(tmp_path, call, ROWS, table=table)).passed().only_output(X), call(X))


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_model_that_counts_its_calls_keeps_the_count(tmp_path, in_a_loop):
    total = tf.Variable(0.0)

    def call(rows):
        if in_a_loop:
            tf.while_loop(lambda i: i < 2, lambda i: [i + 1 + 0 * tf.cast(total.assign_add(1.0), tf.int32)], [0])
        else:
            total.assign_add(tf.reduce_sum(rows))
        return rows + total

    result = convert(function_model(tmp_path, call, ROWS, total=total)).passed()

    for outputs in result.stream([{"rows": X}] * 3):
        assert_close(outputs["output_0"], call(X))


@pytest.mark.parametrize("from_file", [False, True])
def test_lookup_tables_convert(tmp_path, from_file):
    (tmp_path / "words.txt").write_text("cat\ndog\nnaïve\n")
    initialiser = (
        tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
        if from_file
        else tf.lookup.KeyValueTensorInitializer(["cat", "dog", "naïve"], np.arange(3))
    )
    numbers = tf.lookup.StaticHashTable(initialiser, -1)
    names = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.arange(2), ["first", "second"]), "other")

    def call(words):
        return {"ids": numbers.lookup(words), "names": names.lookup(numbers.lookup(words))}

    upload = function_model(tmp_path, call, tf.TensorSpec([None], tf.string), numbers=numbers, names=names)
    (tmp_path / "words.txt").unlink()

    results = convert(upload).passed().run(np.array(["naïve", "cat", "emu"], object))

    assert (results["ids"].tolist(), results["names"].tolist()) == ([2, 0, -1], ["other", "first", "other"])
    if from_file:
        shutil.rmtree(upload / "assets")
        convert(upload).failed("missing_files", "words.txt")
