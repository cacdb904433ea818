"""A difference is excused only when its cause is shown, and a fault that looks like one is not."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import tensorflow as tf
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic

from modelkiln.conversion.build.candidate import Candidate
from modelkiln.conversion.sources.onnx import reading, source
from tests.conversion.graphs import constant, frozen
from tests.onnx_models import saved
from tests.support import convert, noise


class Filter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 5), torch.nn.ReLU(), torch.nn.Conv2d(16, 3, 3))

    def forward(self, x):
        return (torch.sigmoid(self.layers(x)) * 255).round().to(torch.uint8)


@pytest.fixture
def pixels(tmp_path):
    torch.jit.trace(Filter().eval(), torch.rand(1, 3, 96, 96)).save(path := tmp_path / "model.pt")
    return path


def test_pixels_that_round_the_other_way_are_excused(pixels):
    report = convert(pixels).passed().report
    assert any("boundary" in each for each in report.validation.explained)
    assert report.warnings == []


def test_a_few_pixels_that_a_small_fault_moves_are_not(pixels, monkeypatch):
    apply = Candidate.apply_passes

    def with_another_bias(self):
        (bias,) = (value for value in self._model.graph.initializers.values() if list(value.shape) == [3])
        bias.const_value = ir.tensor(bias.const_value.numpy() + np.float32(1e-4), name=bias.name)
        apply(self)

    monkeypatch.setattr(Candidate, "apply_passes", with_another_bias)
    convert(pixels).failed("validation_failed")


def detector(x):
    rows = tf.reshape(x @ constant(6, 20 * 6), [-1, 20, 6])
    corners = tf.sigmoid(rows[..., None, :2] / 9)
    boxes = tf.concat([corners, corners + 0.2], -1)
    return tf.image.combined_non_max_suppression(boxes, tf.sigmoid(rows[..., 4:] * 3), 4, 5, 0.5, 0.6)[0]


def test_scores_that_saturate_and_tie_give_a_warning(tmp_path):
    path = frozen(tmp_path, detector, None, 6)
    report = convert(path).passed().report
    assert any("tie" in warning and "wide values" in warning for warning in report.warnings)
    convert(path, validation={"strict": True}).failed("validation_failed", "tie")


def test_ties_on_every_trial_show_nothing(tmp_path, exported_as):
    head = "g (float[N, 6] x) => (int64[N, 1] y) { scores = MatMul(x, w) y = ArgMax<axis = 1%s>(scores) }"
    weights = ", ".join(["0.3"] * 18)
    graph = head.replace("{ scores", f"<float[6, 3] w = {{{weights}}}> {{ scores")
    exported_as(graph % ", select_last_index = 1")
    convert(saved(tmp_path, graph % "")).failed("validation_failed")


@pytest.fixture
def quantised(tmp_path):
    layers = " ".join(
        f"""p{n} = MatMul(h{n}, w{n}) m{n} = ReduceMean<axes = [-1]>(p{n}) c{n} = Sub(p{n}, m{n}) q{n} = Pow(c{n}, two)
        v{n} = ReduceMean<axes = [-1]>(q{n}) e{n} = Add(v{n}, eps) s{n} = Sqrt(e{n}) u{n} = Div(c{n}, s{n})
        g{n} = Mul(u{n}, gain) b{n} = Add(g{n}, gain) h{n + 1} = Sin(b{n})"""
        for n in range(8)
    )
    graph = f"""g (int64[N, T] ids) => (float[N, T, 128] h8) <float two = {{2}}, float eps = {{1e-5}}>
        {{ h0 = Gather(table, ids) {layers} }}"""
    weights = {f"w{n}": noise(128, 128, seed=n) for n in range(8)}
    (tmp_path / "float").mkdir()
    path = saved(tmp_path / "float", graph, table=noise(50, 128), gain=noise(128) + 2, **weights)
    quantize_dynamic(path, tmp_path / "model.onnx", weight_type=QuantType.QUInt8)
    return tmp_path / "model.onnx"


def test_a_quantised_model_whose_fused_operators_flip_roundings_passes(quantised):
    report = convert(quantised).passed().report
    assert any("node for node" in each for each in report.validation.explained)
    assert report.warnings == []


def test_a_quantised_model_that_is_exported_wrongly_does_not(quantised, monkeypatch):
    edit = source._edit

    def edit_wrongly(model, *arguments):
        [node for node in model.graph if node.op_type == "Sin"][-1].op_type = "Tanh"
        return edit(model, *arguments)

    monkeypatch.setattr(source, "_edit", edit_wrongly)
    convert(quantised).failed("validation_failed")


VOICE = """g (float[N, 20] x, float[3] scales) => (float[N, 20] y) <int64 a = {0}, int64 b = {1}> {
    loudness = Gather(scales, a) speed = Gather(scales, b)
    hiss = RandomNormalLike(x) added = Mul(hiss, loudness) clean = %s(x, speed) y = Add(clean, added)
}"""


def test_a_random_model_is_checked_where_it_repeats(tmp_path, exported_as):
    path = saved(tmp_path, VOICE % "Mul")
    result = convert(path).passed()
    (warning,) = result.report.warnings
    assert "only with scales[0] at 0, where" in warning
    assert result.only_output(np.zeros((50, 20), np.float32), np.float32([2, 1, 1])).std() == pytest.approx(2, 0.2)
    exported_as(VOICE % "Div")
    convert(path).failed("validation_failed")


def test_a_random_model_that_repeats_only_on_nothing_stays_unchecked(tmp_path):
    path = saved(tmp_path, "g (float[N, 4] x) => (float[N, 4] y) { hiss = RandomNormalLike(x) y = Mul(x, hiss) }")
    assert convert(path).failed("validation_failed", "random").report.validation.verdict == "not_run"


def test_a_fault_in_reading_an_onnx_file_is_caught_though_both_sides_share_it(tmp_path, monkeypatch):
    path = saved(tmp_path, "g (float[N, 3] x) => (float[N, 3] y) { y = Mul(x, w) }", w=noise(3))
    result = convert(path, rename_inputs=["z"]).passed()
    assert result.report.validation.upload_ran
    expected = onnxruntime.InferenceSession(path).run(None, {"x": noise(2, 3)})[0]
    np.testing.assert_array_equal(result.only_output(noise(2, 3)), expected)
    monkeypatch.setattr(reading, "_densify", lambda graph: setattr(graph.node[0], "op_type", "Add"))
    convert(path, rename_inputs=["z"]).failed("validation_failed", "In the untouched upload")


def waves_beside(count, factor=1, excess=0):
    """Sines, which amplify rounding on large inputs, and `count` plain outputs that are off by `excess` on those."""
    weights = ", ".join(f"{factor * weight:.9g}" for weight in np.linspace(5, 10, 100))
    return f"""g (float[N, 1] x) => (float[N, ?] y)
        <float[1, 100] w = {{{weights}}}, float[1, {count}] step = {{{", ".join([str(excess)] * count)}}},
        float unit = {{1e-8}}> {{
        phases = MatMul(x, w) waves = Sin(phases)
        square = Mul(x, x) share = Mul(square, unit) plain = Mul(share, step) y = Concat<axis = 1>(waves, plain)
    }}"""


@pytest.mark.parametrize(
    ("count", "excess", "words", "is_searched"),
    [
        (1, 0.1, "amplifies rounding", False),
        (1, 5, "Do not use it", True),
        (60, 0.1, "Do not use it", True),
    ],
    ids=["a few small errors", "a large one", "many"],
)
def test_a_difference_that_rounding_explains_only_in_part_keeps_a_warning(
    tmp_path, exported_as, caplog, count, excess, words, is_searched
):
    exported_as(waves_beside(count, 1 + 2**-21, excess))
    path = saved(tmp_path, waves_beside(count))
    (warning,) = convert(path).passed().report.warnings
    assert words in warning
    assert ("The model is wrong, leaving out" in caplog.text) == is_searched
    convert(path, validation={"strict": True}).failed("validation_failed")
