"""The check of an ONNX model that was made elsewhere."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
import tf2onnx
import torch

from modelkiln.contract.options import Options
from modelkiln.contract.steps import StepRequest, Workspace
from modelkiln.conversion import pipeline
from tests.onnx_models import parse, saved
from tests.support import Converted, convert, noise

WEIGHTS = noise(4, 3)
DENSE = "g (float[N, 4] x) => (float[N, 3] y) { s = MatMul(x, w) y = Relu(s) }"
TWO_HEADS = (
    "g (float[N, 4] x, float[N, 3] b) => (float[N, 3] y, float[N, 4] z) { s = MatMul(x, w) y = Add(s, b) z = Neg(x) }"
)


def compare(original, candidate, **options):
    workspace = Workspace(Path(tempfile.mkdtemp(dir=original.parent)))
    workspace.create()
    (shutil.copytree if original.is_dir() else shutil.copy)(original, workspace.upload / original.name)
    request = StepRequest(step="compare", options=Options.model_validate(options), candidate=candidate)
    return Converted(pipeline.run(request, workspace), workspace.output)


@pytest.fixture
def compared(tmp_path):
    def run(original, candidate, weights=WEIGHTS, **options):
        (tmp_path / "theirs").mkdir(exist_ok=True)
        theirs = saved(tmp_path / "theirs", candidate, w=weights)
        return compare(saved(tmp_path, original, w=WEIGHTS), theirs, **options)

    return run


def test_a_wrong_candidate_fails_and_the_saved_input_shows_it(compared, tmp_path):
    right = compared(DENSE, DENSE).passed()
    assert (right.report.warnings, right.report.validation.batch_sizes) == ([], [1, 4, 8])
    assert right.report.validation.edge_trials and not list(right.output.iterdir())

    other = DENSE.replace("Relu", "Abs").replace(" x", " features").replace("(x", "(features")
    wrong = compared(DENSE, other).failed("validation_failed", "does not match")
    assert [(each.name, each.passed) for each in wrong.report.validation.outputs] == [("y", False)]
    feed = dict(np.load(wrong.output / "failing_input.npz"))
    (theirs,) = onnxruntime.InferenceSession(next((tmp_path / "theirs").glob("*.onnx"))).run(None, feed)
    assert not np.allclose(theirs, np.maximum(feed["features"] @ WEIGHTS, 0), atol=1e-3)


def test_tensors_are_paired_by_shape_only_where_one_fits(compared):
    other = """g (float[N, 3] p, float[N, 4] q) => (float[N, 4] r, float[N, 3] t) {
        s = MatMul(q, w) t = Add(s, p) r = Neg(q)
    }"""
    assert "x with q, b with p" in compared(TWO_HEADS, other).passed().said

    alike = "g (float[N, 4] {0}, float[N, 4] {1}) => (float[N, 4] y) {{ y = Sub({0}, {1}) }}"
    own, other = alike.format("a", "b"), alike.format("p", "q")
    compared(own, other).failed("needs_options", "rename_inputs")
    compared(own, other, rename_inputs={"a": "p", "b": "q"}).passed()
    compared(own, other, rename_inputs={"a": "q", "b": "p"}).failed("validation_failed")


def test_an_output_without_a_partner_is_a_warning_and_an_input_without_one_is_a_failure(compared):
    one_head = TWO_HEADS.replace(", float[N, 4] z", "")
    assert compared(TWO_HEADS, one_head).passed().report.warnings == ["The candidate lacks the original's z."]
    assert "nothing to check the candidate's z" in compared(one_head, TWO_HEADS).passed().said
    compared(TWO_HEADS, one_head, validation={"strict": True}).failed("validation_failed", "lacks")
    compared(one_head, DENSE).failed("validation_failed", "The original takes b")
    compared(DENSE, one_head).failed("validation_failed", "also needs b")


@pytest.mark.parametrize(("own", "theirs", "sizes"), [("1", "N", [1, 4, 8]), ("N", "2", [2]), ("1", "3", [3])])
def test_the_trials_have_the_batch_sizes_that_the_candidate_declares(compared, own, theirs, sizes):
    result = compared(DENSE.replace("N", own), DENSE.replace("N", theirs)).passed()
    assert result.report.validation.batch_sizes == sizes


def test_a_batch_that_is_declared_free_and_is_not_fails(compared):
    baked = DENSE.replace("y = Relu(s)", "r = Relu(s) k = Constant<value_ints = [1, 3]>() y = Reshape(r, k)")
    compared(DENSE, baked).failed("validation_failed", "does not run")


def test_a_reduced_candidate_is_held_to_the_limits_of_its_precision(compared):
    rounded = WEIGHTS.astype(np.float16).astype(np.float32)
    compared(DENSE, DENSE, rounded).failed("validation_failed")
    compared(DENSE, DENSE, rounded, precision="fp16").passed()
    compared(DENSE, DENSE, rounded * np.float32(1.1), precision="fp16").failed("validation_failed")


def test_files_that_cannot_be_judged_say_why(compared, tmp_path):
    compared(DENSE, DENSE.replace("Relu", "Unheard")).failed("validation_failed", "cannot load")
    compared(DENSE, DENSE, opset=13).failed("invalid_options", "does not apply to a comparison")
    original, theirs = saved(tmp_path, DENSE, w=WEIGHTS), tmp_path / "theirs/other.onnx"
    for content in (b"", b"not a model"):
        theirs.write_bytes(content)
        compare(original, theirs).failed("corrupt_model", "other.onnx")

    model = parse(DENSE)
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    onnx.save(model, theirs, save_as_external_data=True, location="weights", size_threshold=0)
    compare(original, theirs).passed()
    theirs.with_name("weights").unlink()
    compare(original, theirs).failed("missing_files", "weights")


def by_tf2onnx(graph, inputs, outputs, folder):
    (folder / "frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
    theirs = folder / "theirs.onnx"
    tf2onnx.convert.from_graph_def(graph.as_graph_def(), input_names=inputs, output_names=outputs, output_path=theirs)
    return folder / "frozen.pb", theirs


def test_a_graph_is_cut_where_the_candidate_begins_and_ends(tmp_path):
    with tf.Graph().as_default() as graph:
        hidden = tf.tanh(tf.compat.v1.placeholder(tf.float32, [None, 4], "x"), "hidden")
        tf.nn.softmax(tf.matmul(hidden, WEIGHTS, name="scores"), name="y")
    result = compare(*by_tf2onnx(graph, ["hidden:0"], ["scores:0"], tmp_path)).passed()
    assert ([each.name for each in result.report.validation.outputs], result.report.warnings) == (["scores:0"], [])


def test_a_training_switch_that_the_candidate_keeps_needs_a_value_unless_a_signature_has_it(tmp_path):
    with tf.Graph().as_default() as graph:
        x, flag = (
            tf.compat.v1.placeholder(tf.float32, [None, 4], "x"),
            tf.compat.v1.placeholder(tf.bool, [], "training"),
        )
        y = tf.identity(tf.cond(flag, lambda: tf.nn.dropout(x, 0.5), lambda: x) * 2, "y")
        with tf.compat.v1.Session() as session:
            tf.compat.v1.saved_model.simple_save(
                session, str(tmp_path / "export"), {"x": x, "training": flag}, {"y": y}
            )
    original, theirs = by_tf2onnx(graph, ["x:0", "training:0"], ["y:0"], tmp_path)

    compare(original, theirs).failed("validation_failed", "also needs training:0", "`constants`")
    for result in (compare(original, theirs, constants={"training": False}), compare(tmp_path / "export", theirs)):
        assert "still takes training:0. It was checked only at False" in result.passed().said


def test_dropout_that_keeps_everything_is_tried_at_both_ends_of_its_draws(compared):
    def with_dropout(mask):
        noise = "draw = RandomUniformLike(s) zero = Constant<value_float = 0.0>() one = Constant<value_float = 1.0>()"
        return DENSE.replace("y = Relu(s)", f"{noise} {mask} kept = Mul(s, mask) y = Relu(kept)")

    exact = with_dropout("keeps = GreaterOrEqual(draw, zero) mask = Cast<to = 1>(keeps)")
    assert "Neither end of their range" in compared(DENSE, exact).passed().said
    by_floor = with_dropout("sum = Add(draw, one) mask = Floor(sum)")
    assert "one draw in 17 million changes the result" in compared(DENSE, by_floor).passed().said
    rarely = with_dropout(
        "rate = Constant<value_float = 1e-6>() keeps = Greater(draw, rate) mask = Cast<to = 1>(keeps)"
    )
    compared(DENSE, rarely).failed("validation_failed", "At one end of their range")


def test_int8_weights_may_share_a_zero_point(tmp_path):
    graph = """g (float[N, 4] x) => (float[N, 4] y) {
        q = QuantizeLinear(x, step, zero) a = DequantizeLinear(q, step, zero) one = DequantizeLinear(u, step, zero)
        b = MatMul(a, one) r = QuantizeLinear(b, step, zero) c = DequantizeLinear(r, step, zero)
        two = DequantizeLinear(v, step, zero) d = MatMul(c, two) t = QuantizeLinear(d, step, zero)
        y = DequantizeLinear(t, step, zero)
    }"""
    weights = {name: (noise(4, 4, seed=seed) * 10).astype(np.int8) for seed, name in enumerate("uv")}
    path = saved(tmp_path, graph, **weights, step=np.array(0.0625, np.float32), zero=np.array(0, np.int8))
    compare(path, path).passed()


class Heads(torch.nn.Module):
    def forward(self, x):
        return x.sum(1), x[:, :2].exp()


def test_outputs_whose_shapes_no_file_states_are_paired_by_a_run(tmp_path):
    torch.export.save(torch.export.export(Heads(), (torch.ones(2, 4),)), tmp_path / "model.pt2")
    theirs = """g (float[2, 4] a) => (float[2, 2] grown, float[2] total) {
        one = Constant<value_ints = [1]>() zero = Constant<value_ints = [0]>() two = Constant<value_ints = [2]>()
        total = ReduceSum<keepdims = 0>(a, one) part = Slice(a, zero, two, one) grown = Exp(part)
    }"""
    assert (
        "output_0 with total, output_1 with grown"
        in compare(tmp_path / "model.pt2", saved(tmp_path, theirs)).passed().said
    )


class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(1, 4))

    def forward(self, x):
        return self.total.add_(x).sin()


def test_a_candidate_without_the_state_of_its_original_fails(tmp_path):
    torch.export.save(torch.export.export(Total(), (torch.zeros(1, 4),)), original := tmp_path / "model.pt2")
    assert (
        compare(original, convert(original).passed().output / "model.onnx").passed().report.validation.longest_sequence
    )

    first_call_only = (
        "g (float[1, 4] x) => (float[1, 4] y) { k = Constant<value_float = 1.0>() s = Add(x, k) y = Sin(s) }"
    )
    compare(original, saved(tmp_path, first_call_only)).failed("validation_failed", "keeps state")
