"""The check of an engine must catch one that was made wrong on purpose. ONNX Runtime runs in the engine's place."""

import contextlib

import numpy as np
import pytest

from modelkiln.contract.options import Options
from modelkiln.conversion.check.approximation import approximated_outputs
from modelkiln.conversion.core import onnx_files, trial_files
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.engine.verification import verify
from tests.onnx_models import saved
from tests.support import convert, noise

WEIGHTS = noise(4, 1000)
HEADS = {
    "plain": ("float", "y = Identity(s)"),
    "tiny values": ("float", "k = Constant<value_float = 1e-9>() y = Mul(s, k)"),
    "1000 classes": ("float", "k = Constant<value_float = 0.05>() t = Mul(s, k) y = Softmax(t)"),
    "scores beside boxes": (
        "float",
        "p = Sigmoid(s) k = Constant<value_float = 600.0>() b = Add(x, k) y = Concat<axis = 1>(p, b)",
    ),
}


class Engine(OnnxRunner):
    def gpu_latency_ms(self, runs):
        return 1.0


def dense(head):
    dtype, body = HEADS.get(head, head)
    return f"g (float[N, 4] x) => ({dtype}[] y) {{ s = MatMul(x, w) {body} }}"


@pytest.fixture
def planned(tmp_path):
    """Converts a model, and gives a function that judges another one as its engine."""

    def plan(graph, precision="fp32", **weights):
        result = convert(saved(tmp_path, graph, **weights), tensorrt=True).passed()
        engine = result.report.engine.model_copy(update={"inputs": result.report.inputs})
        trials = [trial_files.read(result.output / "validation.npz", numbers) for numbers in engine.trials]
        approximated = approximated_outputs(onnx_files.load(result.output / "model.onnx"))
        options = Options(tensorrt=True, precision=precision)

        def verdict_on(other, **other_weights):
            runner = Engine(saved(tmp_path, other, **other_weights), 60)
            verdict_on.warnings = verify(
                engine, trials, options, approximated, lambda _: contextlib.nullcontext(runner)
            )
            return engine.validation.verdict

        assert verdict_on(graph, **weights) == "passed"
        return verdict_on

    return plan


@pytest.mark.parametrize("head", HEADS)
def test_small_outputs_cannot_hide_a_fault_and_rounding_is_no_fault(planned, head):
    verdict_on = planned(dense(head), w=WEIGHTS)
    assert verdict_on(dense(head), w=WEIGHTS * np.float32(1 + 2e-7)) == "passed"
    assert verdict_on(dense(head), w=WEIGHTS * np.float32(1.02)) == "failed"


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("head", HEADS)
def test_an_engine_whose_layer_gives_zeros_fails_at_any_precision(planned, head, precision):
    assert planned(dense(head), precision, w=WEIGHTS)(dense(head), w=WEIGHTS * 0) == "failed"


def test_one_nudged_weight_is_caught(planned):
    nudged = WEIGHTS.copy()
    nudged[np.unravel_index(np.abs(WEIGHTS).argmax(), WEIGHTS.shape)] *= 1.01
    assert planned(dense("plain"), w=WEIGHTS)(dense("plain"), w=nudged) == "failed"


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("a = Relu(x) b = Tanh(x)", "b = Relu(x) a = Tanh(x)"),
        ("a = Relu(x) b = Tanh(x)", "a = Identity(x) b = Tanh(x)"),
        ("a = Transpose<perm = [0, 2, 1]>(x) b = Tanh(x)", "a = Identity(x) b = Tanh(x)"),
        ("a = Softmax<axis = 1>(x) b = Tanh(x)", "a = Softmax<axis = 0>(x) b = Tanh(x)"),
    ],
    ids=["outputs swapped", "activation", "layout", "axis"],
)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_wrong_graph_is_caught(planned, right, wrong, precision):
    graph = "g (float[N, 5, 5] x) => (float[N, 5, 5] a, float[N, 5, 5] b) {{ {} }}"
    assert planned(graph.format(right), precision)(graph.format(wrong)) == "failed"


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_mask_that_is_all_background_fails_where_the_original_has_a_small_object(planned, precision):
    mask = ("bool", "k = Constant<value_float = 2.0>() t = Tanh(x) u = MatMul(t, w) y = Greater(u, k)")
    weights = WEIGHTS / 2.5
    assert planned(dense(mask), precision, w=weights)(dense(mask), w=weights * 0) == "failed"


def test_an_output_that_shows_little_is_a_warning(planned):
    saturated = ("float", "k = Constant<value_float = 1e4>() t = Add(s, k) y = Sigmoid(t)")
    (warning,) = planned(dense(saturated), w=WEIGHTS).warnings
    assert "check of y in model.plan is weak" in warning
    assert planned(dense("plain"), w=WEIGHTS).warnings == []
