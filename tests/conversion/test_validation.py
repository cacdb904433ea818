"""The validator itself: it must catch a model that was made wrong on purpose, and pass one that is right."""

import numpy as np
import onnx_ir as ir
import pytest
import tensorflow as tf

from modelkiln.contract.steps import StepLimits
from modelkiln.conversion.passes import OPTIMISATIONS
from modelkiln.conversion.sources.tensorflow.exporter.export import FUSION, OPTIMISER, FrozenGraphExporter
from modelkiln.conversion.sources.tensorflow.original import TensorFlowOriginal
from tests.conversion.graphs import constant, frozen, new_graph, placeholder, save_frozen, v1
from tests.support import assert_close, convert, noise


@pytest.fixture
def mutate(monkeypatch):
    """Applies a change to every exported graph, or only to those exported with one optional step."""
    export = FrozenGraphExporter.export

    def install(change, only=None):
        def export_wrongly(self, shapes, opset, steps, exposed=()):
            result = export(self, shapes, opset, steps, exposed)
            if only is None or only in steps:
                change(result.model.graph)
            return result

        monkeypatch.setattr(FrozenGraphExporter, "export", export_wrongly)

    return install


def first(graph, *operators):
    return next(node for node in graph if node.op_type in operators)


def scale_weights(shape, factor, where=...):
    def change(graph):
        (value,) = (value for value in graph.initializers.values() if sorted(value.shape) == sorted(shape))
        weights = value.const_value.numpy().copy()
        weights[where] *= factor
        value.const_value = ir.tensor(weights, name=value.name)

    return change


def nudge_one_weight(graph):
    largest = np.unravel_index(np.abs(constant(64, 6)).argmax(), (64, 6))
    scale_weights((64, 6), 1.01, largest)(graph)


def swap_outputs(graph):
    one, other = graph.outputs[:2]
    one.name, other.name = other.name, one.name


def wrong_epsilon(graph):
    first(graph, "BatchNormalization").attributes["epsilon"] = ir.AttrFloat32("epsilon", 1e-5)


def drop_activation(graph):
    first(graph, "Relu").op_type = "Identity"


def transpose_layout(graph):
    first(graph, "Transpose").attributes["perm"] = ir.AttrInt64s("perm", [0, 3, 2, 1])


def shift_padding(graph):
    first(graph, "Conv").attributes["pads"] = ir.AttrInt64s("pads", [1, 1, 0, 0])


@pytest.fixture
def network(tmp_path):
    with new_graph() as session:
        x = tf.nn.conv2d(placeholder(None, 8, 8, 3, name="x"), constant(3, 3, 3, 4), 2, "SAME", name="stem/conv")
        x = tf.nn.relu(x, "stem/relu")
        x = v1.nn.fused_batch_norm(
            x, constant(4) + 1, constant(4), constant(4), [0.5] * 4, 1e-3, is_training=False, name="stem/norm"
        )[0]
        x = tf.matmul(tf.reshape(x, [-1, 64]), constant(64, 6) / 8, name="head/dense")
        return save_frozen(session, tmp_path, tf.nn.softmax(x, name="a"), tf.sigmoid(x, "b"))


@pytest.mark.parametrize(
    ("change", "tensor"),
    [
        (nudge_one_weight, "head/dense:0"),
        (wrong_epsilon, "stem/norm:0"),
        (drop_activation, "stem/relu:0"),
        (transpose_layout, "stem/conv:0"),
        (shift_padding, "stem/conv:0"),
        (swap_outputs, None),
    ],
    ids=["one weight nudged by 1%", "epsilon", "activation", "layout", "padding", "outputs swapped"],
)
def test_a_mutation_is_caught_and_located(network, mutate, change, tensor):
    convert(network).passed()
    mutate(change)

    result = convert(network).failed("validation_failed")

    assert result.report.validation.verdict == "failed"
    assert not all(check.passed for check in result.report.validation.outputs)
    assert (result.output / "model.onnx").exists()
    if tensor:
        assert (result.error.details["tensor"], result.error.details["layer"]) == (tensor, tensor.partition("/")[0])


def test_outputs_are_matched_by_name_not_by_position(network, mutate):
    def reorder(graph):
        graph.outputs[:2] = [graph.outputs[1], graph.outputs[0]]

    mutate(reorder)
    assert convert(network).passed().names("outputs") == ["b:0", "a:0"]


def left_out(result):
    edits = result.passed("step_left_out").report.edits
    return [edit.summary.partition(", which")[0] for edit in edits if edit.kind == "step_left_out"]


@pytest.mark.parametrize("step", [OPTIMISER, FUSION])
def test_an_exporters_step_that_spoils_the_model_is_left_out_alone(network, mutate, step):
    mutate(drop_activation, only=step)
    result = convert(network)
    assert (left_out(result), "BatchNormalization" in result.operators) == ([f"Left out {step}"], True)
    assert result.report.optimisation.after.nodes < result.report.optimisation.before.nodes
    with pytest.raises(AssertionError, match="spoilt"):
        result.passed()


class DropActivationPass(ir.passes.InPlacePass):
    def call(self, model):
        drop_activation(model.graph)
        return ir.passes.PassResult(model, modified=True)


class CrashingPass(ir.passes.InPlacePass):
    def call(self, model):
        raise KeyError("no such node")


def test_only_the_passes_that_spoil_a_model_or_crash_are_left_out_and_named(network, monkeypatch):
    optimised = convert(network).passed().operators
    monkeypatch.setitem(OPTIMISATIONS, "the sharing of equal weights", DropActivationPass)
    monkeypatch.setitem(OPTIMISATIONS, "trip counts for loops", CrashingPass)

    result = convert(network)

    assert left_out(result) == ["Left out trip counts for loops", "Left out the sharing of equal weights"]
    assert (result.operators, "CrashingPass failed" in result.said) == (optimised, True)


def test_the_callers_tolerance_replaces_ours(network, mutate):
    mutate(scale_weights((64, 6), 1.001))
    convert(network).failed("validation_failed")
    convert(network, validation={"atol": 0.1}).passed()


@pytest.mark.parametrize(
    "head",
    [
        lambda x: tf.nn.softmax(x @ constant(4, 1000) / 50),
        lambda x: x @ constant(4, 1000) * 1e-9,
        lambda x: tf.concat([tf.sigmoid(x @ constant(4, 1000)), tf.tile(x + 20, [1, 500]) * 30], 1),
        lambda x: tf.argmax(x @ constant(4, 1000), 1),
        lambda x: tf.sigmoid(x @ constant(4, 1000) + 300),
        lambda x: tf.boolean_mask(y := x @ constant(4, 1000), y > 1e3),
        lambda x: tf.cast(x @ constant(4, 1000) > 1e3, tf.float32),
    ],
    ids=["1000 classes", "tiny values", "scores beside boxes", "argmax", "saturated", "empty", "threshold"],
)
def test_small_or_uninformative_outputs_cannot_hide_a_fault(tmp_path, mutate, head):
    path = frozen(tmp_path, head, None, 4)
    assert convert(path).passed().report.warnings == []

    mutate(scale_weights((4, 1000), 1.02))
    convert(path).failed("validation_failed")


def test_a_weak_check_that_nothing_can_strengthen_is_a_warning(tmp_path):
    result = convert(frozen(tmp_path, lambda x: x @ constant(4, 2) * 1e-9 + 5, None, 4)).passed()
    assert "weak" in result.report.warnings[0]


def test_an_export_that_ignores_its_input_does_not_pass_on_weak_evidence(tmp_path, mutate):
    def collapse(graph):
        node = first(graph, "MatMul", "Gemm")
        node.replace_input_with(0, ir.val("zeros", const_value=ir.tensor(np.zeros((1, 4), np.float32), name="zeros")))
        graph.register_initializer(node.inputs[0])

    mutate(collapse)
    convert(frozen(tmp_path, lambda x: x @ constant(4, 2) * 1e-9 + 5, 1, 4), dynamic_batch=False).failed(
        "validation_failed", "ignores x:0"
    )


@pytest.mark.parametrize(
    "decide",
    [
        lambda scores: tf.argmax(scores, 1),
        lambda scores: tf.gather(constant(6), tf.math.top_k(scores, 2).indices),
        lambda scores: tf.image.non_max_suppression(tf.tile([[0.0, 0, 1, 1]], [6, 1]), scores[0], 3),
        lambda scores: scores[:, 3] > scores[:, 0],
    ],
    ids=["argmax", "top-k", "nms", "comparison"],
)
def test_a_tie_that_falls_the_other_way_does_not_fail_a_right_model(tmp_path, mutate, decide):
    path = frozen(tmp_path, lambda x: decide((tf.abs(x) + 0.1) @ tf.ones([4, 6])), None, 4)

    mutate(scale_weights((4, 6), 1 + 1e-6, (..., 3)))
    assert convert(path).passed().report.validation.inner_tensors


def test_a_wrong_decision_on_right_scores_is_caught(tmp_path, mutate):
    def take_the_least(graph):
        first(graph, "ArgMax").op_type = "ArgMin"

    mutate(take_the_least)
    convert(frozen(tmp_path, lambda x: tf.argmax(x @ constant(4, 6), 1), None, 4)).failed("validation_failed")


def test_the_originals_own_noise_widens_the_tolerance(tmp_path, mutate):
    mutate(scale_weights((4, 4), 1 + 2e-7))
    convert(frozen(tmp_path, lambda x: tf.sin(x @ constant(4, 4) * 300), None, 4)).passed()


def test_a_quantised_output_may_differ_by_one_step_but_not_by_several(tmp_path, mutate):
    path = frozen(
        tmp_path, lambda x: tf.quantization.fake_quant_with_min_max_args(x @ constant(4, 300), -30, 30), None, 4
    )
    mutate(scale_weights((4, 300), 1.002))
    assert convert(path).passed().report.validation.outputs[0].max_abs_error == pytest.approx(60 / 255, rel=1e-3)
    mutate(scale_weights((4, 300), 1.2))
    convert(path).failed("validation_failed")


def test_a_random_model_is_not_run_and_fails_unless_the_caller_allows_it(tmp_path):
    path = frozen(tmp_path, lambda x: x + tf.random.normal(tf.shape(x), seed=1), None, 4)

    strict = convert(path).failed("validation_failed", "random", "required")
    lenient = convert(path, validation={"required": False})

    assert (strict.output / "model.onnx").exists()
    assert (lenient.error, lenient.report.validation.verdict) == (None, "not_run")
    assert "not checked" in lenient.said


def test_a_random_operator_may_not_survive_in_a_deterministic_model(tmp_path, mutate):
    def add_idle_noise(graph):
        tanh = first(graph, "Tanh")
        noisy = ir.node("RandomNormalLike", [tanh.inputs[0]], {"scale": 1e-30})
        total = ir.node("Add", [tanh.inputs[0], noisy.outputs[0]])
        graph.insert_before(tanh, [noisy, total])
        tanh.replace_input_with(0, total.outputs[0])

    mutate(add_idle_noise)
    convert(frozen(tmp_path, tf.tanh, None, 4)).failed("validation_failed", "RandomNormalLike")


def test_an_original_that_does_not_repeat_itself_is_no_reference(tmp_path, monkeypatch):
    run, drift = TensorFlowOriginal.run, iter(range(99))
    monkeypatch.setattr(
        TensorFlowOriginal, "run", lambda *args: {"y:0": run(*args)["y:0"] + np.float32(next(drift) * 1e-6)}
    )
    assert (
        convert(frozen(tmp_path, tf.tanh, None, 4)).failed("validation_failed").report.validation.verdict == "not_run"
    )


def trials_of(result, name="x:0"):
    with np.load(result.passed().output / "validation.npz") as arrays:
        return [arrays[key] for key in arrays.files if key.endswith(f"/in/{name}")]


def test_token_ids_are_valid_reach_the_last_row_and_are_padded_everywhere(tmp_path):
    trials = trials_of(convert(frozen(tmp_path, lambda x: tf.gather(constant(5000, 2), x), None, None, dtype=tf.int32)))

    assert (min(map(np.min, trials)), max(map(np.max, trials))) == (0, 4999)
    assert len({ids.shape[1] for ids in trials}) == 3
    blanks = {tuple(row[[0, len(row) // 2, -1]] == 0) for ids in trials for row in ids}
    assert {(True, False, False), (False, True, False), (False, False, True)} <= blanks


def test_lengths_fit_their_sequences(tmp_path):
    with new_graph() as session:
        y = tf.reverse_sequence(placeholder(None, None, 2, name="x"), placeholder(None, dtype=tf.int32, name="n"), 1, 0)
        result = convert(save_frozen(session, tmp_path, y))

    pairs = list(zip(trials_of(result), trials_of(result, "n:0"), strict=True))
    assert [lengths.max() for _, lengths in pairs] == [sequences.shape[1] for sequences, _ in pairs]
    assert any(len(set(lengths)) > 1 for _, lengths in pairs)


def test_plain_integers_go_below_zero(tmp_path):
    assert min(map(np.min, trials_of(convert(frozen(tmp_path, lambda x: x * 2, None, dtype=tf.int32))))) < 0


def test_images_have_structure_the_models_scale_and_sizes_that_strides_do_not_divide(tmp_path):
    path = frozen(tmp_path, lambda x: tf.nn.conv2d(x / 255, constant(3, 3, 3, 2), 2, "SAME"), None, None, None, 3)

    trials = trials_of(convert(path))

    assert [len(images) for images in trials] == [1, 4, 8]
    assert any(images.shape[1] % 2 for images in trials)
    for images in trials:
        assert 0 <= images.min() < 150 < images.max() <= 255
        assert np.corrcoef(images[:, 1:].ravel(), images[:, :-1].ravel())[0, 1] > 0.5


def test_values_that_only_make_nan_are_replaced(tmp_path):
    result = convert(frozen(tmp_path, tf.math.log, None, 4))
    assert all(values.min() > 0 for values in trials_of(result))
    assert result.report.validation.batch_sizes == [1, 4, 8]


def test_an_endless_loop_is_stopped_and_samples_are_asked_for(tmp_path):
    path = frozen(
        tmp_path, lambda x: tf.while_loop(lambda y: y[0, 0] < 500, lambda y: [y * tf.ones([1, 2])], [x]), 1, 2
    )
    limits = StepLimits(trial_seconds=0.3)

    convert(path, limits=limits).failed("needs_options", "samples", "not finished")
    assert convert(path, {"x": noise(3, 2) + 900}, limits).passed("batch_kept").report.validation.inputs == "samples"


@pytest.mark.parametrize(
    ("samples", "mention"),
    [
        ({"a": noise(2, 4), "b": noise(2, 4)}, "no array for x:0"),
        ({"x": noise(2, 5)}, "[2, 5]"),
        ({"x": np.array([["a"] * 4])}, "float32"),
    ],
)
def test_samples_that_do_not_fit_are_explained(tmp_path, samples, mention):
    convert(frozen(tmp_path, tf.tanh, None, 4), samples).failed("invalid_options", mention)


def test_samples_may_be_saved_without_a_name_and_in_double_precision(tmp_path):
    examples = noise(20, 4).astype(np.float64)
    used = np.concatenate(trials_of(convert(frozen(tmp_path, tf.tanh, None, 4), {"arr_0": examples})))
    assert_close(used[:20], examples.astype(np.float32))
