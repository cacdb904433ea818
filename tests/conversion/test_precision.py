import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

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
    assert scale == pytest.approx(np.abs(x).max() / 127, rel=0.01)
    assert (reduction.calibration_examples, reduction.validation.outputs[0].top1_agreement > 0.8) == (40, True)
    assert result.report.readiness.ready


def test_one_number_for_each_example_is_judged_by_its_spread_over_all_of_them(tmp_path):
    path = saved(tmp_path, "g (float[N, 16] x) => (float[N, 1] y) { y = MatMul(x, w) }", w=noise(16, 1))
    convert(path, {"x": noise(40, 16)}, precision="int8").passed()


def test_int8_is_never_calibrated_on_noise(tmp_path):
    convert(network(tmp_path), precision="int8").failed("invalid_options", "samples")


def test_an_outlier_that_ruins_int8_fails_the_job_and_keeps_the_full_model(tmp_path):
    x = noise(8, 3, 8, 8)
    x[7, 0, 0, 0] = 1e4
    result = convert(network(tmp_path), {"x": x}, precision="int8").failed("validation_failed", "model.int8.onnx")
    assert (result.report.validation.verdict, result.report.reduction.validation.verdict) == ("passed", "failed")


def test_a_tolerance_that_fp16_cannot_meet_fails(tmp_path):
    result = convert(network(tmp_path), {"x": noise(8, 3, 8, 8)}, precision="fp16", validation={"atol": 2e-5})
    result.failed("validation_failed", "model.fp16.onnx")
