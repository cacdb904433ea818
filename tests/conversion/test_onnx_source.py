import numpy as np
import onnx
import onnxruntime
import pytest

from tests.onnx_models import parse
from tests.support import assert_close, convert, noise


def saved(folder, graph, opset=17):
    onnx.save(parse(graph, opset), folder / "model.onnx")
    return folder / "model.onnx"


def test_an_old_opset_is_raised_and_the_ir_version_lowered(tmp_path):
    result = convert(saved(tmp_path, "g (float[N, 3] x) => (float[N, 3] y) { y = Softmax(x) }", opset=11)).passed()
    assert (result.report.opset, result.model.opset_import[0].version, result.model.ir_version) == (17, 17, 8)


@pytest.mark.parametrize(
    ("batch", "there", "step"),
    [
        (1, "1, 24", "Relu(a)"),
        (4, "4, -1", "Relu(a)"),
        (4, "4, 4, 6", "Softmax(a)"),
        (2, "8, 6", "Softmax(a)"),
        (1, "4, 6", "Softmax(a)"),
        (3, "-1, 12", "Softmax(a)"),
    ],
    ids=["flatten", "inferred rest", "equal by chance", "merged with time", "one, merged with time", "split"],
)
def test_a_batch_in_reshapes_is_freed(tmp_path, batch, there, step):
    path = saved(
        tmp_path,
        f"""g (float[{batch}, 4, 6] x) => (float[{batch}, 6, 4] y)
            <int64[{there.count(",") + 1}] there = {{{there}}}, int64[3] back = {{{batch}, 6, 4}}>
            {{ a = Reshape(x, there) b = {step} y = Reshape(b, back) }}""",
    )
    x, original = noise(12, 4, 6), onnxruntime.InferenceSession(path)
    expected = np.concatenate([original.run(None, {"x": part})[0] for part in np.split(x, 12 // batch)])

    result = convert(path).passed()

    assert (result.report.outputs[0].shape, result.report.validation.batch_sizes) == (["batch", 6, 4], [1, 4, 8])
    assert_close(result.only_output(x[:11]), expected[:11])
    assert convert(path, dynamic_batch=False).passed().report.inputs[0].shape == [batch, 4, 6]


@pytest.mark.parametrize(
    ("first", "second", "asked", "expected"),
    [
        ("N, 3", "N, 3", None, [["N", 3], ["N", 3]]),
        ("N, 3", "M, 3", None, [["N", 3], ["M", 3]]),
        ("time, batch", "time, batch", None, [["time", "batch"], ["time", "batch"]]),
        ("N, 3", "N, 3", "a[2,3]", [[2, 3], [2, 3]]),
    ],
)
def test_inputs_keep_their_own_symbols_and_share_a_batch_that_is_fixed(tmp_path, first, second, asked, expected):
    path = saved(
        tmp_path, f"g (float[{first}] a, float[{second}] b) => (float[?, ?] y) {{ y = Concat<axis = 0>(a, b) }}"
    )
    assert [spec.shape for spec in convert(path, inputs=asked).passed().report.inputs] == expected


@pytest.mark.parametrize("batch", [1, 2])
def test_the_batch_is_followed_off_the_first_axis_and_into_an_initial_state(tmp_path, batch):
    model = parse(f"""g (float[{batch}, 5, 3] x) => (float[{batch}, 5, 2] y)
        <int64[2] merged = {{{5 * batch}, 2}}, int64[3] split = {{5, {batch}, 2}}> {{
            steps = Transpose<perm = [1, 0, 2]>(x)
            states = RNN<hidden_size = 2>(steps, w, r, "", "", start)
            rows = Reshape(states, merged)
            scores = Softmax(rows)
            apart = Reshape(scores, split)
            y = Transpose<perm = [1, 0, 2]>(apart)
        }}""")
    weights = {"w": noise(1, 2, 3), "r": noise(1, 2, 2), "start": noise(1, 1, 2).repeat(batch, 1)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, tmp_path / "model.onnx")

    assert convert(tmp_path / "model.onnx", dynamic_batch=True).passed().report.validation.batch_sizes == [1, 4, 8]


def test_a_model_without_a_batch_cannot_be_given_a_free_one(tmp_path):
    path = saved(tmp_path, "g (float[3] x) => (float[3] y) { y = Softmax(x) }")
    convert(path, dynamic_batch=True).failed("invalid_options", "No input has a batch")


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
