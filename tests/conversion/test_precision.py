import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from modelkiln.conversion.check.trials.samples import Samples
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.precision.sample_split import split_samples
from tests.onnx_models import saved
from tests.support import convert, noise

NETWORK = """g (float[N, 3, 8, 8] x) => (float[N, 10] y) {
    a = Conv(x, kernel, bias)
    b = Relu(a)
    c = Flatten(b)
    y = MatMul(c, w)
}"""


def network(folder):
    return saved(folder, NETWORK, kernel=noise(4, 3, 3, 3) / 5, bias=noise(4), w=noise(144, 10) / 12)


def reduced(result):
    return onnx.load(result.output / result.report.reduction.artifact)


def kept(result):
    return {entry.node: entry.reason for entry in result.report.reduction.kept_in_fp32}


@pytest.mark.parametrize(
    ("precision", "dtype", "step"), [("fp16", TensorProto.FLOAT16, 2**-11), ("bf16", TensorProto.BFLOAT16, 2**-8)]
)
def test_the_weights_are_narrow_the_ends_are_not_and_the_reported_error_is_that_of_the_type(
    tmp_path, precision, dtype, step
):
    result = convert(network(tmp_path), {"x": noise(20, 3, 8, 8)}, precision=precision).passed()

    model, (check,) = reduced(result), result.report.reduction.validation.outputs
    assert {tensor.data_type for tensor in model.graph.initializer} == {dtype}
    assert {tensor.data_type for tensor in result.model.graph.initializer} == {TensorProto.FLOAT}
    assert [*model.graph.input, *model.graph.output] == [*result.model.graph.input, *result.model.graph.output]
    assert (step / 4 < check.max_abs_error < step * 20, check.top1_agreement > 0.9, kept(result)) == (True, True, {})


def test_fp16_keeps_the_nodes_that_would_overflow(tmp_path):
    graph = """g (float[N, 4] x) => (float[N, 4] y) {
        [scale] a = MatMul(x, w)
        [square] b = Mul(a, a)
        [root] c = Sqrt(b)
        [squash] y = Log(c)
    }"""
    x = np.abs(noise(9, 4)) + 1

    result = convert(saved(tmp_path, graph, w=np.full((4, 4), 100, np.float32)), {"x": x}, precision="fp16").passed()

    assert [node for node, reason in kept(result).items() if reason == "overflow"] == ["square", "root"]
    (in_real_float16,) = ReferenceEvaluator(reduced(result)).run(None, {"x": x})
    np.testing.assert_allclose(in_real_float16, result.only_output(x), rtol=2e-3)


def test_fp16_keeps_the_nodes_that_would_lose_the_result(tmp_path):
    graph = """g (float[N, 4] x) => (float[N, 4] y) {
        [layer] a = MatMul(x, w)
        [bend] b = Tanh(a)
        [up] c = Add(b, offset)
        [down] d = Sub(c, offset)
        [last] y = Sin(d)
    }"""
    result = convert(
        saved(tmp_path, graph, w=noise(4, 4), offset=np.float32([900, 901, 902, 903])),
        {"x": noise(9, 4)},
        precision="fp16",
    )
    assert (kept(result.passed())["up"], kept(result)["down"], "layer" in kept(result)) == (
        "accuracy",
        "accuracy",
        False,
    )


def test_ids_that_come_as_floats_are_not_rounded(tmp_path):
    graph = """g (float[N, 2] x) => (float[N, 2, 3] y) <float one = {1}> {
        shifted = Add(x, one)
        ids = Cast<to = 7>(shifted)
        rows = Gather(table, ids)
        y = Tanh(rows)
    }"""
    result = convert(
        saved(tmp_path, graph, table=noise(5000, 3)), {"x": np.float32([[1, 2]] * 3)}, precision="fp16"
    ).passed()
    (actual,) = ReferenceEvaluator(reduced(result)).run(None, {"x": np.float32([[4097, 4098]])})
    np.testing.assert_allclose(actual, np.tanh(noise(5000, 3)[None, 4098:4100]), atol=2e-3)


def test_int8_is_symmetric_per_channel_and_calibrated_on_the_samples(tmp_path):
    x = noise(40, 3, 8, 8) * 7

    result = convert(network(tmp_path), {"x": x}, precision="int8").passed()

    model, reduction = reduced(result), result.report.reduction
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    pairs = [
        node
        for node in model.graph.node
        if node.op_type.endswith("QuantizeLinear") or node.op_type == "DequantizeLinear"
    ]
    assert all(constants[node.input[2]].dtype == np.int8 and not constants[node.input[2]].any() for node in pairs)
    scale = next(constants[node.input[1]] for node in pairs if node.input[0] == "x")
    peaks = np.sort(np.abs(x).max(axis=(1, 2, 3)))[-9:]  # Eight samples are held out.
    assert np.isclose(peaks, scale * 127, rtol=1e-3).any()
    assert (reduction.calibration_examples, reduction.validation.outputs[0].top1_agreement > 0.8) == (32, True)
    assert result.report.readiness.ready


def test_one_number_for_each_example_is_judged_by_its_spread_over_all_of_them(tmp_path):
    path = saved(tmp_path, "g (float[N, 16] x) => (float[N, 1] y) { y = MatMul(x, w) }", w=noise(16, 1))
    convert(path, {"x": noise(40, 16)}, precision="int8").passed()


def test_int8_is_never_calibrated_on_noise(tmp_path):
    convert(network(tmp_path), precision="int8").failed("invalid_options", "samples")


def test_an_outlier_that_ruins_int8_fails_the_job_and_keeps_the_full_model(tmp_path):
    x = noise(8, 16)
    x[7, 0] = 1e4
    path = saved(tmp_path, "g (float[N, 16] x) => (float[N, 10] y) { y = MatMul(x, w) }", w=noise(16, 10))
    result = convert(path, {"x": x}, precision="int8").failed("validation_failed", "model.int8.onnx")
    assert (result.report.validation.verdict, result.report.reduction.validation.verdict) == ("passed", "failed")


def test_a_tolerance_that_fp16_cannot_meet_fails(tmp_path):
    result = convert(network(tmp_path), {"x": noise(8, 3, 8, 8)}, precision="fp16", validation={"atol": 2e-5})
    result.failed("validation_failed", "model.fp16.onnx")


def error_by_column(result, x):
    """Each column's root-mean-square error in real float16 or int8, as a share of its spread."""
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.x64quantprecision", "1")  # Without VNNI, int8 products saturate.
    session = onnxruntime.InferenceSession(result.output / result.report.reduction.artifact, settings)
    model = ReferenceEvaluator(reduced(result)) if result.report.reduction.precision == "fp16" else session
    expected, (actual,) = result.only_output(x), model.run(None, {"x": x})
    return np.sqrt(np.mean((actual - expected) ** 2, axis=0)) / expected.std(axis=0)


@pytest.mark.parametrize("count", [5, 200])
def test_fp16_keeps_what_inputs_with_a_large_offset_need(tmp_path, count):
    graph = """g (float[N, 2] x) => (float[N, 1] y) <float mean = {51.5}, float deviation = {0.02}> {
        [centre] a = Sub(x, mean)
        b = Div(a, deviation)
        c = MatMul(b, w)
        d = Relu(c)
        [last] y = MatMul(d, v)
    }"""
    path, x = saved(tmp_path, graph, w=noise(2, 16), v=noise(16, 1)), 51.5 + 0.02 * noise(200, 2)

    result = convert(path, {"x": x[:count]}, precision="fp16").passed()

    assert ("centre" in kept(result), "last" in kept(result)) == (True, False)
    assert error_by_column(result, x).max() < 0.01


def test_fp16_keeps_what_an_output_with_a_large_offset_needs(tmp_path):
    graph = "g (float[N, 4] x) => (float[N, 2] y) { [layer] a = MatMul(x, w) b = Tanh(a) c = Mul(b, s) y = Add(c, m) }"
    path = saved(tmp_path, graph, w=noise(4, 2), s=np.float32([0.02, 0.03]), m=np.float32([51.5, -0.1]))

    result = convert(path, {"x": noise(60, 4)}, precision="fp16").passed()

    assert error_by_column(result, noise(200, 4, seed=1)).max() < 0.01
    assert "layer" not in kept(result)


@pytest.mark.parametrize("large", [300, 1e6])
@pytest.mark.parametrize("is_channels_first", [False, True])
def test_int8_fails_where_it_loses_a_score_beside_a_large_column(tmp_path, large, is_channels_first):
    weights, x = np.float32([[1, 0], [0, 1]]), noise(100, 2) * np.float32([large, 1])
    graph = "g (float[N, 2] x) => (float[N, 2] y) { y = MatMul(x, w) }"
    if is_channels_first:
        weights, x = weights[..., None], noise(100, 2, 5) * np.float32([[large], [1]])
        graph = "g (float[N, 2, 5] x) => (float[N, 2, 5] y) { y = Conv(x, w) }"
    path = saved(tmp_path, graph, w=weights)

    result = convert(path, {"x": x}, precision="int8").failed("validation_failed", "model.int8.onnx")

    assert error_by_column(result, x).max() > 0.5
    (suggested,) = result.error.details["suggested_options"]
    assert error_by_column(convert(path, {"x": x}, **suggested).passed(), x).max() < 0.01


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
@pytest.mark.parametrize("last", ["Softmax", "Sigmoid", "Relu"])
def test_rare_classes_and_units_that_are_mostly_off_do_not_fail_a_good_model(tmp_path, precision, last):
    graph = f"g (float[N, 16] x) => (float[N, 100] y) {{ a = MatMul(x, w) b = Add(a, bias) y = {last}(b) }}"
    path = saved(tmp_path, graph, w=noise(16, 100) / 4, bias=np.linspace(0, -15, 100, dtype=np.float32))
    convert(path, {"x": noise(100, 16, seed=1)}, precision=precision).passed()


def test_int8_is_calibrated_on_a_draw_from_all_of_samples_that_are_in_order(tmp_path):
    path = saved(tmp_path, "g (float[N, 4] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=noise(4, 2))
    x = noise(2000, 4) * np.linspace(0.1, 10, 2000, dtype=np.float32)[:, None]

    result = convert(path, {"x": x}, precision="int8").passed()

    assert (result.report.reduction.calibration_examples, result.report.warnings) == (512, [])
    assert error_by_column(result, x[-500:]).max() < 0.05


@pytest.mark.parametrize(("shape", "given"), [(["batch", 1], [1]), ([4, 1], [1]), ([1, 1], [1, 1])])
def test_no_sample_both_calibrates_and_judges(shape, given):
    split = split_samples(Samples({"x": np.arange(90).reshape(-1, *given)}), InputShapes({"x": shape}), 8)

    calibrating, judging = (
        {int(n) for (feed,) in feeds for n in feed["x"].flat} for feeds in (split.calibration, split.held_out)
    )

    assert (calibrating & judging, len(calibrating | judging), len(calibrating)) == (
        set(),
        90,
        split.calibration_examples,
    )
    assert min(judging) < 30 < 60 < max(judging)


def test_the_few_samples_that_set_the_range_are_never_left_out():
    x = noise(5000, 2)
    x[4321, 1] = -50
    split = split_samples(Samples({"x": x}), InputShapes({"x": ["batch", 2]}), 8)
    assert (min(feed["x"].min() for (feed,) in split.calibration), split.calibration_examples) == (-50, 512)


def test_int8_says_when_too_few_samples_leave_none_to_hold_out(tmp_path):
    path, few, strict = network(tmp_path), {"x": noise(10, 3, 8, 8)}, {"strict": True}
    assert "too few to hold any out" in convert(path, few, precision="int8").passed().report.warnings[0]

    result = convert(path, few, precision="int8", validation=strict).failed("validation_failed", "too few")
    assert (result.report.validation.verdict, result.report.reduction.validation.verdict) == ("passed", "failed")
    convert(path, {"x": noise(24, 3, 8, 8)}, precision="int8", validation=strict).passed()


def test_int8_fails_where_it_loses_a_small_quantity_that_could_pass_for_a_probability(tmp_path):
    path = saved(tmp_path, "g (float[N, 2] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=np.eye(2, dtype=np.float32))
    x = np.random.default_rng(0).random((100, 2), np.float32) * np.float32([1, 0.004])
    result = convert(path, {"x": x}, precision="int8").failed("validation_failed")
    assert error_by_column(result, x).max() > 0.5


@pytest.mark.parametrize(
    "start",
    [
        "a = Sub(x, mean) b = Div(a, deviation) c = MatMul(b, w)",
        "b = BatchNormalization<epsilon = 1e-9>(x, ones, zeros, mean, variance) c = MatMul(b, w)",
        "b = LayerNormalization<epsilon = 1e-9>(x, ones) c = MatMul(b, w)",
        "c = Gemm(x, folded, bias)",
    ],
)
def test_fp16_keeps_the_centring_of_its_inputs_without_samples_too(tmp_path, start):
    ones, w = np.ones(4, np.float32), noise(4, 16) / 2
    weights = {"mean": 51.5 * ones, "deviation": 0.02 * ones, "variance": 0.0004 * ones, "ones": ones, "w": w}
    weights |= {"zeros": 0 * ones, "folded": w / 0.02, "bias": -51.5 / 0.02 * w.sum(axis=0)}
    graph = f"g (float[N, 4] x) => (float[N, 3] y) {{ {start} d = Tanh(c) [last] y = MatMul(d, v) }}"
    path = saved(tmp_path, graph, v=noise(16, 3), **{name: each for name, each in weights.items() if name in start})

    result = convert(path, precision="fp16").passed()

    assert error_by_column(result, 51.5 + 0.02 * noise(200, 4)).max() < 0.01
    assert "last" not in kept(result)


def test_int8_fails_where_it_loses_a_score_in_a_model_without_a_batch(tmp_path):
    path = saved(tmp_path, "g (float[2] x) => (float[2] y) { y = MatMul(x, w) }", w=np.eye(2, dtype=np.float32))
    convert(path, {"x": noise(100, 2)}, precision="int8").passed()
    convert(path, {"x": noise(100, 2) * np.float32([1000, 1])}, precision="int8").failed("validation_failed")


@pytest.mark.parametrize("base", ["x", "mean"])
def test_fp16_keeps_an_offset_that_is_put_back_where_samples_are_too_few_to_show_a_spread(tmp_path, base):
    graph = f"""g (float[N, 4] x) => (float[N, 4] y) <float mean = {{51.5}}> {{
        a = Sub(x, mean)
        [layer] b = MatMul(a, w)
        t = Tanh(b)
        c = Add(t, {base})
        y = Relu(c)
    }}"""
    x = 51.5 + 0.02 * noise(200, 4)

    result = convert(saved(tmp_path, graph, w=noise(4, 4)), {"x": x[:1]}, precision="fp16").passed()

    assert error_by_column(result, x).max() < 0.01
    assert "layer" not in kept(result)


def test_fp16_is_judged_on_the_last_of_samples_that_are_in_order_too(tmp_path):
    graph = "g (float[N, 4] x) => (float[N, 4] y) { a = MatMul(x, w) b = Mul(a, a) y = Sqrt(b) }"
    x = noise(400, 4) * np.repeat(np.float32([1, 1, 1, 500]), 100)[:, None]
    result = convert(saved(tmp_path, graph, w=noise(4, 4)), {"x": x}, precision="fp16").passed()
    assert error_by_column(result, x[-100:]).max() < 0.01


def test_int8_keeps_the_one_layer_that_would_lose_the_result(tmp_path):
    graph = """g (float[N, 2] x) => (float[N, 3] y) {
        [uneven] a = MatMul(x, u)
        b = Tanh(a)
        [middle] c = MatMul(b, v)
        d = Relu(c)
        y = MatMul(d, w)
    }"""
    units = np.float32([1000, 1])
    path = saved(tmp_path, graph, u=noise(2, 8) / units[:, None], v=noise(8, 8), w=noise(8, 3))

    result = convert(path, {"x": noise(200, 2) * units}, precision="int8").passed()

    assert kept(result) == {"uneven": "accuracy"}
    assert [node.op_type for node in reduced(result).graph.node].count("QuantizeLinear") == 2
    assert error_by_column(result, noise(200, 2, seed=1) * units).max() < 0.05


def test_int8_fails_where_it_loses_the_ranking_of_scores_that_share_a_large_term(tmp_path):
    graph = "g (float[N, 16] x) => (float[N, 5] y) { y = MatMul(x, w) }"
    path = saved(tmp_path, graph, w=noise(16, 5) + 300 * noise(16, 1, seed=1))
    result = convert(path, {"x": noise(100, 16, seed=2)}, precision="int8").failed("validation_failed")
    assert result.report.reduction.validation.outputs[0].top1_agreement < 0.8


def test_int8_fails_where_it_loses_a_slice_of_an_inner_axis(tmp_path):
    path = saved(tmp_path, "g (float[N, 3, 4, 8] x) => (float[N, 3, 4, 2] y) { y = MatMul(x, w) }", w=noise(8, 2))
    x = noise(100, 3, 4, 8) * np.float32([[500], [500], [500], [1]])
    convert(path, {"x": x}, precision="int8").failed("validation_failed", "model.int8.onnx")


@pytest.mark.parametrize("large", [1, 300])
def test_int8_warns_where_a_few_large_samples_hide_that_it_loses_the_rest(tmp_path, large):
    path = saved(tmp_path, "g (float[N, 8] x) => (float[N, 3] y) { y = MatMul(x, w) }", w=noise(8, 3))
    x = noise(300, 8, seed=1)
    x[::4] *= large
    assert ("median sample" in convert(path, {"x": x}, precision="int8").passed().said) == (large > 1)
