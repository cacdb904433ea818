"""State in SavedModels, TensorFlow 1 graphs and Keras models. Each result is streamed beside its original."""

import runpy

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tests.conversion.graphs import dense, new_graph, placeholder, save_checkpoint, v1, variable
from tests.conversion.keras_files import both, saved, stated_version
from tests.conversion.tfjs_files import sixteenths, write_model
from tests.support import assert_close, convert, noise

ROW = tf.TensorSpec([1, 4], name="x")
either_kind = pytest.mark.parametrize("modern", [False, True], ids=["reference", "resource"])


def calls(*shape):
    return [noise(*shape, seed=seed) for seed in range(5)]


def assert_gives(result, arrays, expected):
    results = result.stream([{result.names("inputs")[0]: array} for array in arrays])
    for outputs, wanted in zip(results, expected, strict=True):
        assert_close(outputs[result.names("outputs")[0]], wanted)


def assert_streams(result, original, arrays):
    """`original` is called with each array in turn, from its saved state."""
    assert_gives(result, arrays, map(original, arrays))


def state_of(result):
    return [pair.input.removeprefix("state.") for pair in result.report.state]


def saved_model(folder, step, *specs, **values):
    """A module with these variables, whose signature is `step`. Returns its folder and its function."""
    module = tf.Module()
    for name, value in values.items():
        setattr(module, name, value if isinstance(value, tf.Variable) else tf.Variable(value))
    function = tf.function(lambda *inputs: step(module, *inputs), input_signature=specs or [ROW])
    reset = tf.function(lambda: [each.assign(tf.zeros_like(each)) for each in module.variables], input_signature=[])
    signatures = {"serving_default": function.get_concrete_function(), "reset": reset.get_concrete_function()}
    tf.saved_model.save(module, str(folder / "saved"), signatures=signatures)
    return folder / "saved", function


def test_reads_see_the_writes_before_them_and_only_what_an_output_needs_is_state(tmp_path):
    @tf.function
    def remember(module, x):
        module.older.assign(module.last)
        module.last.assign(x)

    def step(module, x):
        before = module.total + module.older
        module.total.assign_add(x[0])
        between = module.total * 2
        module.total.assign_sub(between / 8)
        remember(module, x)
        module.scratch.assign(x * x)
        module.calls.assign_add(1)
        return before + between * module.total + module.scratch / tf.cast(module.steps.assign_add(1), tf.float32)

    rows = {name: noise(1, 4, seed=len(name)) for name in ("last", "older", "scratch")}
    upload, original = saved_model(tmp_path, step, total=noise(4), calls=0, steps=np.int64(3), **rows)

    result = convert(upload, dynamic_batch=False).passed()

    assert state_of(result) == ["last", "older", "steps", "total"]
    assert "calls, scratch, which is not state" in result.said
    assert_streams(result, original, calls(1, 4))


def test_partial_writes(tmp_path):
    def step(module, x):
        at = module.position % 3
        module.ring.scatter_update(tf.IndexedSlices(x, [at]))
        module.ring.scatter_add(tf.IndexedSlices(0.5, tf.constant([0, 0, 2])))
        module.ring.scatter_nd_sub([[1, 2]], x[:, 0])
        module.ring[at, 1::2].assign(x[0, :2] * 3)
        module.position.assign_add(1)
        return module.ring * 1 + tf.gather(module.ring, [at])

    upload, original = saved_model(tmp_path, step, ring=noise(3, 4), position=1)

    assert_streams(convert(upload, dynamic_batch=False).passed(), original, calls(1, 4))


def test_writes_in_branches_and_loops(tmp_path):
    def step(module, x):
        if module.is_first:
            module.level.assign(x[0])
            module.is_first.assign(False)
        for at in tf.range(4):
            module.turns.assign_add(1)
            if x[0, at] > 0:
                module.level.assign(module.level * 0.5 + x[0, at])
        if tf.reduce_sum(x) > 0:
            module.rises.assign_add(1)
            x = -x
        return tf.tanh(module.level) + x

    upload, original = saved_model(tmp_path, step, level=noise(4), is_first=True, turns=0, rises=0)

    result = convert(upload, dynamic_batch=False).passed()

    assert state_of(result) == ["is_first", "level"]
    assert_streams(result, original, calls(1, 4))


@pytest.mark.parametrize("shape", [[None, 4], None])
def test_a_history_grows_along_one_axis(tmp_path, shape):
    def step(module, x):
        module.history.assign(tf.concat([module.history, x], 0))
        return tf.reshape(tf.reduce_mean(module.history, 0), [1, 4])

    history = tf.Variable(tf.zeros([0, 4]), shape=tf.TensorShape(shape))
    upload, original = saved_model(tmp_path, step, tf.TensorSpec([None, 4], name="x"), history=history)

    result = convert(upload).passed()

    length, width = result.model.graph.input[1].type.tensor_type.shape.dim
    assert (bool(length.dim_param), width.dim_value) == (True, 4)
    assert_streams(result, original, [noise(rows, 4) for rows in (1, 3, 2)])


def test_a_cut_keeps_the_writes_that_the_signature_runs(tmp_path):
    def step(module, x):
        scaled = tf.multiply(x, module.count, "scaled")
        module.count.assign_add(1.0)
        return tf.tanh(scaled)

    upload, _ = saved_model(tmp_path, step, count=2.0)
    (meta_graph,) = SavedModel.FromString((upload / "saved_model.pb").read_bytes()).meta_graphs
    call = meta_graph.signature_def["serving_default"].outputs["output_0"].name.removesuffix(":0")

    result = convert(upload, outputs=f"{call}/StatefulPartitionedCall/scaled", dynamic_batch=False).passed()

    counts = iter(range(2, 9))
    assert_streams(result, lambda x: x * next(counts), calls(1, 4))


def test_frozen_pb_takes_and_gives_the_state(tmp_path):
    upload, _ = saved_model(tmp_path, lambda module, x: x + module.total.assign_add(x), total=noise(1, 4))
    graph = v1.GraphDef.FromString((convert(upload, dynamic_batch=False).passed().output / "frozen.pb").read_bytes())
    x, total = calls(1, 4)[1:3]

    with new_graph() as session:
        tf.graph_util.import_graph_def(graph, name="")
        following = session.run("next_state.total:0", {"serving_default_x:0": x, "state.total:0": total})

    assert_close(following, total + x)


@pytest.mark.parametrize(
    ("step", "value", "mention"),
    [
        (lambda module, x: module.kept.scatter_mul(tf.IndexedSlices(x, [0])) + x, noise(2, 4), "ResourceScatterMul"),
        (lambda module, x: module.kept.assign(module.kept + "a") == tf.as_string(x), "text", "string"),
    ],
)
def test_state_without_a_form_in_onnx_is_refused_by_name(tmp_path, step, value, mention):
    convert(saved_model(tmp_path, step, kept=value)[0]).failed("unsupported_op", "stateful", "kept", mention)


@either_kind
@pytest.mark.parametrize("is_run_by_the_output", [False, True])
def test_a_recurrent_graph(tmp_path, modern, is_run_by_the_output):
    with new_graph(modern) as session:
        x, memory, steps = placeholder(1, 4), variable("memory", 1, 3), variable("steps")
        new = tf.tanh(dense(x, 3, "cell") + memory * steps)
        with tf.control_dependencies([new]):
            update = tf.group(v1.assign(memory, new), v1.assign_add(steps, 0.25))
        with tf.control_dependencies([update] if is_run_by_the_output else []):
            y = tf.nn.softmax(new)
        upload = save_checkpoint(session, tmp_path)
        expected = [session.run([y, update], {x: array})[0] for array in calls(1, 4)]

    result = convert(upload, dynamic_batch=False).passed()

    assert (state_of(result), result.names("outputs")[0]) == (["memory", "steps"], y.name)
    assert ("no output runs" in " ".join(result.report.warnings)) != is_run_by_the_output
    assert_gives(result, calls(1, 4), expected)


@either_kind
def test_a_graph_reads_what_it_has_written(tmp_path, modern):
    with new_graph(modern) as session:
        x, table = placeholder(1, 4), variable("table", 3, 4)
        with tf.control_dependencies([v1.scatter_add(table, [1], x)]):
            shifted = table[2].assign(table[1] / 2)
        with tf.control_dependencies([shifted]):
            y = tf.multiply(table, x, "y")
        upload = save_checkpoint(session, tmp_path)
        expected = [session.run(y, {x: array}) for array in calls(1, 4)]

    assert_gives(convert(upload, outputs="y", dynamic_batch=False).passed(), calls(1, 4), expected)


def test_the_state_of_a_loop_that_was_trained(tmp_path):
    with new_graph(modern=True) as session:
        x, weights = placeholder(1, 4), variable("weights", 4, 4)
        memory = v1.get_variable("memory", initializer=noise(1, 4), trainable=False)
        _, new = tf.while_loop(lambda at, _: at < 2, lambda at, h: (at + 1, tf.tanh(h @ weights + x)), (0, memory * 1))
        y, update = tf.identity(new * 2, "y"), v1.assign(memory, new)
        v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(y))
        upload = save_checkpoint(session, tmp_path)
        expected = [session.run([y, update], {x: array})[0] for array in calls(1, 4)]

    assert_gives(convert(upload, outputs="y", dynamic_batch=False).passed(), calls(1, 4), expected)


def test_a_local_variable_begins_with_its_initialiser(tmp_path):
    with new_graph() as session:
        memory = v1.get_variable("memory", initializer=tf.fill([1, 4], 0.5), collections=[v1.GraphKeys.LOCAL_VARIABLES])
        new = tf.tanh(dense(x := placeholder(1, 4), 4, "cell") + memory)
        with tf.control_dependencies([v1.assign(memory, new)]):
            y = tf.identity(new, "y")
        upload = save_checkpoint(session, tmp_path)
        session.run(memory.initializer)
        expected = [session.run(y, {x: array}) for array in calls(1, 4)]

    assert_gives(convert(upload, dynamic_batch=False).passed(), calls(1, 4), expected)


def test_a_graph_that_is_frozen_but_for_its_state_needs_no_checkpoint(tmp_path):
    with new_graph() as session:
        memory = v1.get_variable("memory", initializer=tf.fill([1, 4], 0.5))
        new = tf.tanh(tf.matmul(x := placeholder(1, 4), noise(4, 4)) + memory)
        with tf.control_dependencies([v1.assign(memory, new)]):
            y = tf.identity(new, "y")
        (tmp_path / "model.pb").write_bytes(session.graph_def.SerializeToString())
        session.run(memory.initializer)
        expected = [session.run(y, {x: array}) for array in calls(1, 4)]

    assert_gives(convert(tmp_path / "model.pb").passed(), calls(1, 4), expected)


@pytest.mark.parametrize("modern", [False, True])
def test_a_counter_that_an_output_reads_is_frozen_with_a_warning_or_kept_on_request(tmp_path, modern):
    with new_graph(modern) as session:
        position = v1.get_variable("position", initializer=1.0, trainable=False)
        tf.multiply(placeholder(1, 4), position, "y")
        v1.assign_add(position, 1.0) if modern else v1.assign(position, position + 1)
        upload = save_checkpoint(session, tmp_path)

    (warning,) = convert(upload, outputs="y").passed().report.warnings
    assert "Froze position" in warning
    result = convert(upload, outputs="y", inference_mode=False, dynamic_batch=False).passed()
    assert_gives(result, calls(1, 4), [x * np.float32(number) for number, x in enumerate(calls(1, 4), 1)])


def test_inference_mode_false_runs_a_delay_line_after_the_outputs(tmp_path):
    with new_graph(modern=True) as session:
        x, last, older = placeholder(1, 4), variable("last", 1, 4), variable("older", 1, 4)
        tf.add(x, older, "y")
        v1.assign(older, last)
        v1.assign(last, x)
        upload = save_checkpoint(session, tmp_path)
        series = [*session.run([older, last]), *calls(1, 4)]

    result = convert(upload, outputs="y", inference_mode=False, dynamic_batch=False).passed()

    assert not result.report.warnings
    assert_gives(result, calls(1, 4), map(np.add, calls(1, 4), series))


@either_kind
def test_a_read_and_a_write_in_no_order_are_refused(tmp_path, modern):
    with new_graph(modern) as session:
        x, last = placeholder(1, 4), variable("last", 1, 4)
        change = x - last
        with tf.control_dependencies([v1.assign(last, x)]):
            tf.identity(change, "y")
        upload = save_checkpoint(session, tmp_path)

    convert(upload, outputs="y").failed("unsupported_op", "last", "either order", "control_dependencies")


def test_a_write_in_a_tensorflow_1_branch_is_refused(tmp_path):
    with new_graph() as session:
        x, peak = placeholder(1, 4), variable("peak")
        top = tf.reduce_max(x)
        tf.divide(x, tf.cond(top > peak, lambda: v1.assign(peak, top), lambda: tf.identity(peak)), "y")
        upload = save_checkpoint(session, tmp_path)

    convert(upload, outputs="y").failed("unsupported_op", "peak", "TensorFlow 1 branch")


def stateful(keras, shape, *layers, batch=1):
    return keras.Sequential([keras.Input(shape, batch_size=batch, name="x"), *layers])


@pytest.mark.parametrize(("keras", "kind", "pieces"), [(tf_keras, "GRU", 1), (keras3, "LSTM", 2)])
def test_a_recurrent_layer_keeps_its_fused_operator_and_gets_a_free_batch(tmp_path, keras, kind, pieces):
    model = stateful(keras, (2, 4), getattr(keras.layers, kind)(3, stateful=True, name="memory"), batch=2)
    model.save(tmp_path / "model.keras")

    result = convert(tmp_path / "model.keras").passed()

    assert state_of(result) == [f"memory.states.{number}" for number in range(pieces)]
    assert (result.operators.count(kind), result.report.inputs[0].shape[0]) == (1, "batch")
    assert_streams(result, model, calls(2, 2, 4))


@both
def test_wrapped_stacked_and_nested_layers(tmp_path, keras):
    layers, settings = keras.layers, {"stateful": True, "unroll": True, "return_sequences": True}
    inner = stateful(keras, (1, 4), layers.Bidirectional(layers.SimpleRNN(2, **settings)))
    model = stateful(keras, (1, 4), inner, layers.RNN([layers.GRUCell(3), layers.LSTMCell(2)], **settings))

    path = saved(model, tmp_path)

    # Standalone Keras's Bidirectional is restated, so a second copy of the model proves the original.
    result = convert(path if keras is keras3 else stated_version(path, "2.2.4"), dynamic_batch=False).passed()

    assert len(state_of(result)) == 5
    assert_streams(result, model, calls(1, 1, 4))


def test_a_convolutional_lstm(tmp_path):
    model = stateful(tf_keras, (1, 4, 4, 1), tf_keras.layers.ConvLSTM2D(2, 3, stateful=True))
    assert_streams(convert(saved(model, tmp_path), dynamic_batch=False).passed(), model, calls(1, 1, 4, 4, 1))


def test_a_stateful_model_that_keras_cannot_run_is_refused(tmp_path):
    layers = tf_keras.layers
    front = [layers.Conv2D(2, 3, data_format="channels_first"), layers.Reshape((2, 4))]
    model = stateful(tf_keras, (1, 4, 4), *front, layers.SimpleRNN(2, stateful=True, name="memory"))
    convert(saved(model, tmp_path)).failed("unsupported_op", "memory", "channels_last")


def test_a_cut_leaves_out_the_state_beyond_it(tmp_path):
    settings = {"stateful": True, "unroll": True, "return_sequences": True}
    first, second = (tf_keras.layers.SimpleRNN(4, name=name, **settings) for name in ("first", "second"))
    path = saved(stateful(tf_keras, (2, 4), first, second), tmp_path)

    for layer, cut in ((first, {"outputs": "first"}), (second, {"inputs": "first"})):
        result = convert(path, dynamic_batch=False, **cut).passed()

        assert state_of(result) == [f"{layer.name}.states.0"]
        assert_streams(result, lambda x, layer=layer: layer(tf.constant(x)), calls(1, 2, 4))


@both
def test_a_saved_model_of_a_stateful_keras_model_starts_where_it_was_saved(tmp_path, keras):
    model = stateful(keras, (2, 4), keras.layers.LSTM(3, stateful=True))
    model(noise(1, 2, 4))
    if keras is keras3:
        model.export(tmp_path / "saved", verbose=False, input_signature=[tf.TensorSpec([1, 2, 4])])
    else:
        model.save(tmp_path / "saved")

    assert_streams(convert(tmp_path / "saved").passed(), model, calls(1, 2, 4))


def test_a_tensorflow_js_layers_model(tmp_path):
    model = stateful(tf_keras, (2, 4), tf_keras.layers.SimpleRNN(3, stateful=True, unroll=True, name="rnn"))
    model.set_weights([sixteenths(*each.shape) / 4 for each in model.weights])
    weights = [(each.name.removesuffix(":0"), each.numpy()) for each in model.weights]
    topology = {"keras_version": "2.15.0", "model_config": {"class_name": "Sequential", "config": model.get_config()}}

    assert_streams(convert(write_model(tmp_path / "upload", topology, weights)).passed(), model, calls(1, 2, 4))


SMOOTHER = """
import keras

class Smoother(keras.layers.Layer):
    def build(self, shape):
        self.level = self.add_weight(shape=shape[-1:], initializer="random_normal", trainable=False)

    def call(self, x):
        change = x - self.level
        self.level.assign_add(0.25 * change[0])
        return change + self.level
"""


def test_a_layer_of_the_authors_own_that_assigns_its_weight(tmp_path):
    (upload := tmp_path / "upload").mkdir()
    (upload / "layers.py").write_text(SMOOTHER)
    model = stateful(keras3, (4,), runpy.run_path(str(upload / "layers.py"))["Smoother"](name="smoother"), batch=None)
    model.save(upload / "model.keras")

    result = convert(upload, code="layers.py").passed()

    assert state_of(result) == ["smoother.level"]
    assert_streams(result, model, calls(2, 4))
