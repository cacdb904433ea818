"""TFLite models that keep state in resource variables. One interpreter, never reset, gives the expected results."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.tools import flatbuffer_utils

from modelkiln.conversion.sources.tensorflow.tflite import source, state
from tests.conversion.test_tflite_reference import edited, with_its_original
from tests.support import assert_close, convert, noise

ROW = (1, 3)
SMALLER = {"optimizations": [tf.lite.Optimize.DEFAULT]}


def written(folder, converter, storage="float", shape=ROW):
    if storage != "float":
        vars(converter).update(SMALLER)
    if storage == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if storage.startswith("int"):
        converter.representative_dataset = lambda: ([noise(*shape, seed=seed)] for seed in range(30))
        converter._experimental_variable_quantization = True
    if storage == "int16":
        converter.target_spec.supported_ops = [
            tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        ]
    (folder / "model.tflite").write_bytes(converter.convert())
    return folder / "model.tflite"


def saved(folder, functions, storage="float", shape=ROW, layer=None, **initial):
    """Each function takes `x` and then the variables by name. A dictionary of them gives several signatures."""
    module = tf.Module()
    module.layer = layer
    module.held = {
        name: value if isinstance(value, tf.Variable) else tf.Variable(value, name=name)
        for name, value in initial.items()
    }

    def traced(function):
        def call(x):
            results = function(x, **module.held)
            return results if isinstance(results, dict) else {"y": results}

        return tf.function(call, autograph=False).get_concrete_function(tf.TensorSpec(shape, name="x"))

    functions = functions if isinstance(functions, dict) else {"serving_default": functions}
    tf.saved_model.save(module, str(folder / "source"), {key: traced(each) for key, each in functions.items()})
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "source"), list(functions))
    return written(folder, converter, storage, shape)


def calls(shape=ROW, count=12):
    return [noise(*shape, seed=100 + seed) for seed in range(count)]


def assert_streams_alike(result, path, shape=ROW, tolerance=1e-5, signature=None):
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    runner = Interpreter(str(path), experimental_op_resolver_type=kernels).get_signature_runner(signature)
    (name,) = runner.get_input_details()
    for x, actual in zip(calls(shape), result.stream([{name: x} for x in calls(shape)]), strict=True):
        expected = runner(**{name: x})
        for output, values in expected.items():
            np.testing.assert_allclose(actual[output], values, rtol=1e-4, atol=tolerance, strict=True)


def state_of(result):
    return sorted(pair.input.removeprefix("state.") for pair in result.report.state)


def first_values(result):
    with np.load(result.output / "initial_state.npz") as arrays:
        return dict(arrays)


def operators(model, kind):
    return [
        (subgraph, operator)
        for subgraph in model.subgraphs
        for operator in subgraph.operators
        if flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex) == kind
    ]


def streaming(x, history):
    window = tf.concat([history, x], 1)
    history.assign(window[:, x.shape[1] :])
    return tf.tanh(tf.reshape(window, [1, -1]) @ (noise(64, 24) / 8) + noise(24))


@pytest.mark.parametrize(
    ("storage", "dtype", "tolerance"),
    [
        ("float", "float32", 1e-5),
        ("float16", "float32", 1e-5),
        ("dynamic", "float32", 0.05),
        ("int8", "int8", 0.05),
        ("int16", "int16", 1e-3),
    ],
)
def test_a_history_is_state_in_the_type_that_the_file_stores(tmp_path, storage, dtype, tolerance):
    path = saved(tmp_path, streaming, storage, (1, 2, 8), history=noise(1, 6, 8))

    result = convert(path).passed()

    assert [(name, array.dtype) for name, array in first_values(result).items()] == [("state.history", dtype)]
    assert_streams_alike(result, path, (1, 2, 8), tolerance)


def test_a_stateful_keras_model_converts(tmp_path):
    model = tf_keras.Sequential([tf_keras.Input((2, 3), batch_size=1), tf_keras.layers.LSTM(4, stateful=True)])
    path = written(tmp_path, tf.lite.TFLiteConverter.from_keras_model(model))

    result = convert(path).passed("batch_kept")  # The file's loop has the batch in its constants.

    streamed = result.stream([{result.names("inputs")[0]: x} for x in calls((1, 2, 3))])
    for x, actual in zip(calls((1, 2, 3)), streamed, strict=True):
        assert_close(actual[result.names("outputs")[0]], model(x))
    assert len(result.report.state) == 2


def delayed(x, newer, older, count, scratch):
    count.assign_add(1)
    results = {"y": older + scratch.assign(x * 2), "now": x + 1}
    older.assign(newer)
    newer.assign(x)
    return results


@pytest.fixture(scope="module")
def delay_line(tmp_path_factory):
    first = {"newer": noise(*ROW, seed=1), "older": noise(*ROW, seed=2), "count": 0, "scratch": noise(*ROW)}
    return saved(tmp_path_factory.mktemp("delay"), delayed, **first)


def test_only_what_reaches_an_output_in_some_later_call_is_state(delay_line):
    result = convert(delay_line).passed()

    assert state_of(result) == ["newer", "older"]
    assert_close(first_values(result)["state.older"], noise(*ROW, seed=2))
    assert [sorted(edit.places) for edit in result.report.edits if "count" in edit.places] == [["count", "scratch"]]
    assert_streams_alike(result, delay_line)


def test_state_follows_the_outputs_that_are_asked_for(delay_line):
    result = convert(delay_line, outputs=["now"]).passed()
    assert not result.report.state
    assert_close(result.only_output(noise(*ROW)), noise(*ROW) + 1)


def test_the_original_goes_on_from_its_last_call_until_it_is_reset(delay_line, monkeypatch):
    _, original = with_its_original(delay_line, monkeypatch)
    runner = Interpreter(str(delay_line)).get_signature_runner()
    expected = [runner(x=x)["y"] for x in calls(count=4)]

    for _ in range(2):
        original.reset()
        original.run({"x": calls()[0]}, ["now"])
        assert_close(np.array([original.run({"x": x}, ["y"])["y"] for x in calls(count=4)[1:]]), expected[1:])


@pytest.mark.parametrize("fault", ["first value", "swapped pair"])
def test_wrong_state_fails_the_check(delay_line, monkeypatch, fault):
    def spoiled(*arguments):
        one, other = state.expose_state(*arguments)
        if fault == "first value":
            return [replace(one, initial=one.initial * 0), other]
        return [replace(one, after=other.after), replace(other, after=one.after)]

    monkeypatch.setattr(source, "expose_state", spoiled)
    convert(delay_line).failed("validation_failed")


def in_a_branch(x, total, count):
    def add():
        count.assign_add(1)
        return total.assign_add(x)

    return tf.cond(tf.reduce_sum(x) > 0, add, lambda: total * 2)


def in_a_branch_of_a_loop(x, total, count):
    def turn(at, y):
        return at + 1, tf.tanh(y + in_a_branch(y - 0.1, total, count) / 4)

    return tf.while_loop(lambda at, _: at < 3, turn, (0, x))[1]


def in_a_branch_without_results(x, total, count):
    def add():
        total.assign(total / 2 + x)

    def skip():
        count.assign_add(1)

    tf.cond(tf.reduce_sum(x) > 0, add, skip)
    return total + x


@pytest.mark.parametrize("function", [in_a_branch, in_a_branch_of_a_loop, in_a_branch_without_results])
def test_variables_are_followed_through_branches_and_loops(tmp_path, function):
    path = saved(tmp_path, function, total=noise(*ROW), count=0)

    result = convert(path).passed("batch_kept")  # One condition holds for the whole batch.

    assert state_of(result) == ["total"]
    assert_streams_alike(result, path)


def test_a_read_takes_the_stored_integers_whatever_its_own_quantisation_is(tmp_path):
    def relabel_the_read(model):
        ((main, read),) = operators(model, "READ_VARIABLE")
        quantisation = main.tensors[read.outputs[0]].quantization
        quantisation.scale, quantisation.zeroPoint = quantisation.scale / 2, quantisation.zeroPoint + 9

    def echo(x, last):
        y = x / 2 + last
        last.assign(x)
        return y

    path = edited(saved(tmp_path, echo, "int8", last=noise(*ROW)), relabel_the_read)
    assert_streams_alike(convert(path).passed(), path, tolerance=0.03)


def test_a_quantised_variable_is_handed_through_a_branch(tmp_path):
    def latch(x, held):
        def keep():
            held.assign(tf.cast(x, tf.int8))

        y = tf.cast(held, tf.float32) + x
        tf.cond(tf.reduce_sum(x) > 0, keep, lambda: None)
        return y

    def quantise_in_place_of_the_casts(model):
        for subgraph, cast in operators(model, "CAST"):
            is_read = subgraph is model.subgraphs[0]
            stored = subgraph.tensors[(cast.inputs if is_read else cast.outputs)[0]]
            stored.quantization = schema.QuantizationParametersT(
                scale=[0.5 if is_read else 0.03], zeroPoint=[3 * is_read]
            )
            code = schema.BuiltinOperator.DEQUANTIZE if is_read else schema.BuiltinOperator.QUANTIZE
            model.operatorCodes.append(schema.OperatorCodeT(code, builtinCode=code))
            cast.opcodeIndex, cast.builtinOptionsType, cast.builtinOptions = len(model.operatorCodes) - 1, 0, None

    path = edited(saved(tmp_path, latch, held=np.array([[5, -7, 90]], np.int8)), quantise_in_place_of_the_casts)
    assert_streams_alike(convert(path).passed("batch_kept"), path)


def test_two_branches_may_share_their_subgraphs_and_not_their_variables(tmp_path):
    def both(x, first, second):
        return in_a_branch(x, first) - 3 * in_a_branch(x, second)

    def in_a_branch(x, total):
        return tf.cond(tf.reduce_sum(x) > 0, lambda: total.assign_add(x), lambda: total * x)

    def share(model):
        (_, one), (_, other) = operators(model, "IF")
        other.builtinOptions = one.builtinOptions

    path = edited(saved(tmp_path, both, first=noise(*ROW), second=noise(*ROW, seed=1)), share)
    assert_streams_alike(convert(path).passed("batch_kept"), path)


def test_each_signature_has_the_state_that_it_writes_and_reads(tmp_path):
    signatures = {"add": lambda x, total: total.assign_add(x), "peek": lambda x, total: total * x}
    path = saved(tmp_path, signatures, total=noise(*ROW))

    adding, peeking = (convert(path, signature=signature).passed() for signature in signatures)

    assert (state_of(adding), state_of(peeking)) == (["total"], [])
    assert_streams_alike(adding, path, signature="add")
    assert_close(peeking.only_output(noise(*ROW, seed=1)), noise(*ROW) * noise(*ROW, seed=1))


@pytest.mark.parametrize(("storage", "tolerance"), [("float", 1e-5), ("int8", 0.03)])
def test_a_fused_layer_in_a_model_with_state_keeps_its_own_too(tmp_path, storage, tolerance):
    layer = tf_keras.Sequential([tf_keras.Input((2, 3), batch_size=1), tf_keras.layers.LSTM(4, return_sequences=True)])

    def function(x, last):
        y = layer(x + last)
        last.assign(x)
        return y

    path = saved(tmp_path, function, storage, (1, 2, 3), layer, last=noise(1, 2, 3))
    assert operators(flatbuffer_utils.read_model(str(path)), "UNIDIRECTIONAL_SEQUENCE_LSTM")

    result = convert(path).passed()

    assert (len(result.report.state), result.report.validation.reference_changes) == (3, [])
    assert "fused layers" in result.said
    assert_streams_alike(result, path, (1, 2, 3), tolerance)


def test_the_scores_back_an_output_that_is_all_but_constant(tmp_path):
    def rare(x, total):
        return tf.sigmoid(total.assign(total / 2 + x) - 40)

    assert not convert(saved(tmp_path, rare, total=noise(*ROW))).passed().report.warnings


def test_the_original_says_what_other_quantised_scores_would_give(tmp_path, monkeypatch):
    def both(x, total):
        scores = total.assign(total / 2 + x) @ noise(3, 4)
        return {"y": tf.sigmoid(scores), "scores": scores}

    _, original = with_its_original(saved(tmp_path, both, "int8", total=noise(*ROW)), monkeypatch)
    (scores,), (first, second) = original.upstream_of("y"), calls(count=2)

    earlier = original.run({"x": first}, ["y", scores.name])

    assert_close(original.run({"x": second, scores.name: earlier[scores.name]}, ["y"])["y"], earlier["y"])
    assert np.abs(original.run({"x": second}, ["y"])["y"] - earlier["y"]).max() > 0.1


def test_a_free_batch_beside_state_without_one_stays_free(tmp_path):
    def centred(x, mean):
        return x - mean.assign(0.9 * mean + 0.1 * tf.reduce_mean(x, 0))

    path = saved(tmp_path, centred, shape=(None, 3), mean=noise(3))
    assert_streams_alike(convert(path).passed(), path, (5, 3))


def test_a_batch_that_is_declared_free_is_not_run_past_the_variable_that_it_fills(tmp_path):
    path = saved(tmp_path, lambda x, total: total.assign(total / 2 + x), shape=(None, 3), total=noise(*ROW))

    result = convert(path).passed()

    assert max(result.report.validation.batch_sizes) > 1
    assert_streams_alike(result, path)


def test_a_variable_that_grows_is_refused(tmp_path):
    def remember(x, history):
        return tf.reduce_sum(history.assign(tf.concat([history, x], 0)), 0)

    history = tf.Variable(noise(*ROW), shape=[None, 3], name="history")
    convert(saved(tmp_path, remember, history=history)).failed("unsupported_op", "history", "shape")


def test_a_variable_without_a_first_value_is_refused(tmp_path):
    def skip_the_initialiser(model):
        ((main, call),) = operators(model, "CALL_ONCE")
        main.operators.remove(call)

    path = edited(saved(tmp_path, lambda x, total: total.assign_add(x), total=noise(*ROW)), skip_the_initialiser)
    convert(path).failed("unsupported_op", "total", "first value")


def test_a_loop_whose_condition_assigns_is_refused(tmp_path):
    def function(x, turns):
        return tf.while_loop(lambda _: turns.assign_add(1) % 3 > 0, lambda y: (y * 2,), (x,))[0]

    convert(saved(tmp_path, function, turns=0)).failed("unsupported_op", "WHILE", "turns")
