import numpy as np
import onnx

from modelkiln.conversion.core import onnx_files
from tests.onnx_models import parse, saved
from tests.support import assert_close, convert, noise


def test_an_old_opset_is_raised_and_the_ir_version_lowered(tmp_path):
    result = convert(saved(tmp_path, "g (float[N, 3] x) => (float[N, 3] y) { y = Softmax(x) }", opset=11)).passed()
    assert (result.report.opset, result.model.opset_import[0].version, result.model.ir_version) == (17, 17, 8)


def test_external_data_comes_only_from_the_upload(tmp_path):
    model, weights = parse("g (float[N, 3] x) => (float[N, 400] y) { y = MatMul(x, w) }"), noise(3, 400)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    (upload := tmp_path / "upload").mkdir()
    onnx.save(model, upload / "m.onnx", save_as_external_data=True, location="m.weights")
    assert_close(convert(upload).passed().only_output(noise(2, 3)), noise(2, 3) @ weights)

    outside = (upload / "m.weights").rename(tmp_path / "secret")
    model.graph.initializer[0].external_data[0].value = str(outside)
    (upload / "m.onnx").write_bytes(model.SerializeToString())
    convert(upload).failed("missing_files", "secret")


def test_custom_operators_are_named(tmp_path):
    convert(saved(tmp_path, "g (float[3] x) => (float[3] y) { y = acme.Warp(x) }")).failed(
        "unsupported_op", "acme::Warp"
    )


def test_an_invalid_model_is_corrupt(tmp_path):
    convert(saved(tmp_path, "g (float[3] x) => (float[3] y) { y = Add(x, nowhere) }")).failed(
        "corrupt_model", "nowhere"
    )


def test_a_wrong_output_shape_and_weights_listed_as_inputs_are_repaired(tmp_path):
    graph = "g (float[N, 3] x, float[3, 2] w) => (float[N, 3] y) { y = MatMul(x, w) }"
    result = convert(saved(tmp_path, graph, w=noise(3, 2))).passed()
    assert (result.names("inputs"), result.report.outputs[0].shape) == (["x"], ["N", 2])
    assert "Corrected the declared shape of y" in result.said


def test_nodes_out_of_order_and_a_future_ir_version_are_repaired(tmp_path):
    model = parse("g (float[N, 3] x) => (float[N, 3] y) { y = Relu(a) a = Neg(x) }")
    model.ir_version = 60
    assert_close(convert(saved(tmp_path, model)).passed().only_output(noise(2, 3)), np.maximum(-noise(2, 3), 0))


def test_an_opset_that_onnx_runtime_no_longer_has_is_raised(tmp_path):
    result = convert(saved(tmp_path, "g (float[2, 3] x) => (float[2, 3] y) { a = Relu(x) y = Add(a, x) }", opset=6))
    assert (result.passed().report.opset, len(result.report.validation.reference_changes)) == (17, 1)


def test_a_model_exported_for_training_is_put_in_inference_mode(tmp_path):
    graph = """g (float[4, 3] x, int64[4] labels, bool training) => (float loss, float[3] new_mean)
    <float rate = {0.5}> {
        normal, new_mean, new_variance = BatchNormalization<training_mode = 1>(x, scale, bias, mean, variance)
        scores = Dropout(normal, rate, training)
        loss = SoftmaxCrossEntropyLoss(scores, labels)
    }"""
    scale, bias, mean, variance = (np.abs(noise(3, seed=seed)) + 0.5 for seed in range(4))

    result = convert(saved(tmp_path, graph, scale=scale, bias=bias, mean=mean, variance=variance)).passed()

    assert (result.names("inputs"), result.names("outputs")) == (["x"], ["scores"])
    assert_close(result.only_output(noise(7, 3)), (noise(7, 3) - mean) / np.sqrt(variance + 1e-5) * scale + bias)


CHAIN = "g (float[N, 3] x, float[N, 3] z) => (float[N, 3] y) { a = Relu(x) b = Neg(a) y = Add(b, z) }"


def test_the_graph_is_cut_at_inner_tensors(tmp_path):
    result = convert(saved(tmp_path, CHAIN), inputs="a", outputs="b").passed()
    assert (result.names("inputs"), result.operators) == (["a"], ["Neg"])
    convert(saved(tmp_path, CHAIN), inputs="z", outputs="b").failed("invalid_options", "do not depend on z")
    convert(saved(tmp_path, CHAIN), outputs="bb").failed("invalid_options", "nearest: b")


def test_an_input_can_be_fixed(tmp_path):
    result = convert(saved(tmp_path, CHAIN), constants={"z": 2}).passed()
    assert_close(result.only_output(noise(2, 3)), 2 - np.maximum(noise(2, 3), 0))


def test_a_cut_can_leave_a_custom_operator_out(tmp_path):
    path = saved(tmp_path, "g (float[N, 3] x) => (float[N, 3] y) { a = Relu(x) y = EfficientNMS_TRT(a) }")
    convert(path).failed("unsupported_op", "EfficientNMS_TRT", "TensorRT plugins")
    assert convert(path, outputs="a").passed().operators == ["Relu"]


def test_local_functions_and_sparse_weights_are_read(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 17, "mine" : 1]>
        g (float[1, 4] x) => (float[1, 4] y) { y = mine.Shift(x, w) }
        <domain: "mine", opset_import: ["" : 17]> Shift (a, b) => (c) { c = Add(a, b) }""")
    values, places = onnx.numpy_helper.from_array(np.float32([5]), "w"), onnx.numpy_helper.from_array(np.int64([2]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [4]))
    assert_close(
        convert(saved(tmp_path, model)).passed().only_output(noise(3, 4)), noise(3, 4) + np.float32([0, 0, 5, 0])
    )


def test_external_data_that_is_cut_short_is_named(tmp_path):
    (upload := tmp_path / "upload").mkdir()
    model = onnx.load(saved(tmp_path, "g (float[N, 3] x) => (float[N, 400] y) { y = MatMul(x, w) }", w=noise(3, 400)))
    onnx.save(model, upload / "m.onnx", save_as_external_data=True, location="m.weights")
    (upload / "m.weights").write_bytes((upload / "m.weights").read_bytes()[:-8])
    convert(upload).failed("corrupt_model", "m.weights")


def test_a_model_with_even_its_shapes_in_external_data_changes_its_opset_and_batch(tmp_path):
    (upload := tmp_path / "upload").mkdir()
    graph = "g (float[1, 2, 3] x) => (float[1, 400] y) { flat = Reshape(x, to) y = MatMul(flat, w) }"
    model = onnx.load(saved(tmp_path, graph, 13, to=np.int64([1, 6]), w=noise(6, 400)))
    onnx.save(model, upload / "m.onnx", save_as_external_data=True, size_threshold=0, all_tensors_to_one_file=False)
    assert convert(upload, dynamic_batch=True).passed().report.opset == 17


def test_weights_past_the_limit_of_one_file_go_into_a_second(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "_ROOM_FOR_THE_GRAPH", onnx.checker.MAXIMUM_PROTOBUF - 4000)
    path = saved(tmp_path, "g (float[1, 3] x) => (float[1, 400] y) { y = MatMul(x, w) }", w=noise(3, 400))

    result = convert(path).passed()

    assert (result.output / "model.onnx").stat().st_size < 4000 < (result.output / "model.onnx.data").stat().st_size
    assert_close(result.only_output(noise(2, 3)), noise(2, 3) @ noise(3, 400))


def test_a_result_converts_again(tmp_path):
    first = convert(saved(tmp_path, CHAIN)).passed()
    again = convert(first.output / "model.onnx").passed()
    onnx.checker.check_model(again.model)
    assert again.operators == first.operators


def test_a_softmax_of_huge_scores_may_break_a_tie_either_way(tmp_path):
    """Folding the two scales into the weights rounds the scores, which are equal but for rounding, otherwise."""
    graph = """g (float[N, 2, 6, 6] x) => (float[N, 2, 6, 6] y)
        { a = Conv(x, w) b = Mul(a, scale) y = Softmax<axis = 1>(b) }"""
    w = np.float32([[1.1, 0.7], [3.3, 2.1]]).reshape(2, 2, 1, 1)
    convert(saved(tmp_path, graph, w=w, scale=np.float32([3e12, 1e12]).reshape(2, 1, 1))).passed()


def test_a_model_whose_input_has_the_wrong_rank_for_its_operator_is_corrupt(tmp_path):
    path = saved(tmp_path, "g (float[2, 3, 5] x) => (float[] y) { y = Gemm(x, w) }", w=noise(5, 7))
    convert(path).failed("corrupt_model", "Gemm")


def test_a_loss_without_any_sign_of_training_is_an_output(tmp_path):
    graph = """g (float[N, 4] scores, int64[N] tokens) => (float[N] surprise)
        { surprise = SoftmaxCrossEntropyLoss<reduction = "none">(scores, tokens) }"""
    result = convert(saved(tmp_path, graph)).passed()
    assert_close(result.only_output(np.zeros((1, 4), np.float32), np.int64([2])), np.log(np.float32([4])))


def test_a_declared_input_does_not_go_without_a_warning_and_an_option_keeps_it(tmp_path):
    graph = """g (float[N, 3] x, float gain, bool sample) => (float[N, 3] y) <float rate = {0.5}>
        { louder = Mul(x, gain) y = Dropout(louder, rate, sample) }"""
    path = saved(tmp_path, graph, gain=np.array(2, np.float32))
    default, switch = convert(path).passed().report.warnings
    assert ("gain" in default and "`inputs`" in default, "sample" in switch and "`inference_mode`" in switch) == (
        True,
        True,
    )
    kept = convert(path, inputs="gain", inference_mode=False).passed()
    assert kept.names("inputs") == ["x", "gain", "sample"]
