"""Freeing and changing the batch, and other sizes."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.onnx_models import parse, saved
from tests.support import assert_close, convert, noise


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


def row_by_row(path, x, batch, axis=0):
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, {"x": part})[0] for part in np.split(x, len(x) // batch)], axis)


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = Slice(x, zeros, ends)", {"zeros": np.int64([0, 0]), "ends": np.int64([2, 3])}),
        ("a = Reshape(x, to) y = Expand(a, wide)", {"to": np.int64([2, 1, 24]), "wide": np.int64([2, 3, 24])}),
        ("t = Tile(token, times) y = Concat<axis = 1>(t, x)", {"token": noise(1, 1, 6), "times": np.int64([2, 1, 1])}),
        ('y = Resize(x, "", "", sizes)', {"sizes": np.int64([2, 4, 12])}),
        ("z = ConstantOfShape(s) y = Concat<axis = 2>(x, z)", {"s": np.int64([2, 4, 1])}),
        ("s = Concat<axis = 0>(b, rest) y = Reshape(x, s)", {"b": np.int64([2]), "rest": np.int64([8, 3])}),
        (
            "h = Reshape(x, heads) m = Add(h, mask) y = Reshape(m, back)",
            {"heads": np.int64([8, 6]), "mask": np.tile(noise(4, 6), (2, 1)), "back": np.int64([2, 24])},
        ),
        ("y = GatherND(x, at)", {"at": np.int64([[[0, 3], [0, 1]], [[1, 3], [1, 1]]])}),
        ("f = Reshape(x, flat) y = Gather(f, at)", {"flat": np.int64([8, 6]), "at": np.int64([[3, 1], [7, 5]])}),
        (
            "m = ReduceMax<axes = [2]>(x) a = ArgMax<axis = 1, keepdims = 0>(m) at = Concat<axis = 1>(rows, a) "
            "y = GatherND(x, at)",
            {"rows": np.int64([[0], [1]])},
        ),
    ],
    ids=[
        "slice",
        "expand",
        "tile",
        "resize",
        "zeros",
        "computed target",
        "mask over merged heads",
        "row numbers",
        "flat row numbers",
        "row numbers beside found places",
    ],
)
def test_the_batch_is_taken_out_of_each_kind_of_constant(tmp_path, body, weights):
    path = saved(tmp_path, f"g (float[2, 4, 6] x) => (float[] y) {{ {body} }}", **weights)
    result = convert(path, dynamic_batch=True).passed()
    assert_close(result.only_output(noise(6, 4, 6)), row_by_row(path, noise(6, 4, 6), 2))


def test_a_batch_is_freed_beside_a_length_that_is_free_already(tmp_path):
    graph = """g (float[2, T, 6] x) => (float[] y) <int64[1] two = {2}, int64[2] rest = {-1, 3}> {
        time = Shape<start = 1, end = 2>(x)
        target = Concat<axis = 0>(two, time, rest)
        y = Reshape(x, target)
    }"""
    result = convert(saved(tmp_path, graph), dynamic_batch=True).passed()
    assert_close(result.only_output(noise(5, 9, 6)), noise(5, 9, 6).reshape(5, 9, 2, 3))


@pytest.mark.parametrize("batch", [1, 3])
def test_an_output_may_have_the_batch_on_another_axis_or_behind_time_or_not_at_all(tmp_path, batch):
    graph = f"""g (float[{batch}, 5, 2] x) => (float[] steps, float[] rows, float[] anchors)
        <int64[2] merged = {{{5 * batch}, 2}}> {{
            steps = Transpose<perm = [1, 0, 2]>(x)
            rows = Reshape(steps, merged)
            anchors = Neg(table)
        }}"""
    result = convert(saved(tmp_path, graph, table=noise(1, 4))).passed()

    assert result.report.outputs[0].shape == [5, "batch", 2]
    assert_close(result.run(noise(7, 5, 2))["rows"], noise(7, 5, 2).transpose(1, 0, 2).reshape(35, 2))
    assert result.report.outputs[2].shape == [1, 4]


def test_recurrent_inputs_have_their_batch_second_and_an_input_without_one_is_left_alone(tmp_path):
    graph = """g (float[5, 1, 3] x, float[1, 1, 2] start, float[2] gain) => (float[] y) {
        all, last = RNN<hidden_size = 2>(x, w, r, "", "", start)
        y = Mul(last, gain)
    }"""
    result = convert(saved(tmp_path, graph, w=noise(1, 2, 3), r=noise(1, 2, 2))).passed()
    assert [spec.shape for spec in result.report.inputs] == [[5, "batch", 3], [1, "batch", 2], [2]]


def test_a_batch_of_one_is_placed_where_the_nodes_after_it_need_it(tmp_path):
    graph = """g (float[1, 5, 3] x, float[1, 2] h) => (float[] y) <int64[3] to = {1, 1, 2}> {
        steps = Transpose<perm = [1, 0, 2]>(x)
        start = Reshape(h, to)
        all, y = RNN<hidden_size = 2>(steps, w, r, "", "", start)
    }"""
    result = convert(saved(tmp_path, graph, w=noise(1, 2, 3), r=noise(1, 2, 2)), dynamic_batch=True).passed()
    assert result.report.outputs[0].shape == [1, "batch", 2]


@pytest.mark.parametrize(
    ("batch", "body", "reason"),
    [
        (4, "[culprit] m = ReduceMean<axes = [0]>(a) y = Sub(a, m)", "ReduceMean at culprit mixes"),
        (1, "[culprit] y = Softmax<axis = 0>(a)", "Softmax at culprit mixes"),
        (4, "t = Transpose(a) [culprit] s = MatMul(a, t) y = MatMul(s, a)", "MatMul at culprit mixes"),
        (4, "[culprit] y = Add(a, per_row)", "Add at culprit treats each example by its place"),
        (4, "[culprit] y = MatMul(square, a)", "MatMul at culprit"),
    ],
)
def test_a_model_that_mixes_rows_keeps_its_batch_and_the_node_is_named(tmp_path, batch, body, reason):
    path = saved(
        tmp_path,
        f"g (float[{batch}, 6] x) => (float[{batch}, 6] y) {{ a = Tanh(x) {body} }}",
        per_row=noise(4, 6),
        square=noise(4, 4),
    )

    kept = convert(path).passed("batch_kept")

    assert (kept.report.inputs[0].shape, reason in kept.said) == ([batch, 6], True)
    convert(path, dynamic_batch=True).failed("invalid_options", reason)
    convert(path, inputs="x[2,6]").failed("invalid_options", reason)


def test_a_new_fixed_batch_leaves_no_shape_arithmetic(tmp_path):
    graph = "g (float[5, 4, 6] x) => (float[5, 5, 6] y) { y = Concat<axis = 1>(token, x) }"
    result = convert(saved(tmp_path, graph, token=noise(1, 1, 6).repeat(5, 0)), inputs="x[1,4,6]").passed()
    assert (result.report.outputs[0].shape, result.operators) == ([1, 5, 6], ["Concat"])


CONVOLUTION = "g (float[1, 3, 16, 16] x) => (float[1, 2, 14, 14] y) { y = Conv(x, w) }"


def test_a_fixed_height_and_width_can_be_named_and_are_checked_at_several_sizes(tmp_path):
    asked = [{"name": "x", "shape": ["batch", 3, "height", "width"]}]

    result = convert(saved(tmp_path, CONVOLUTION, w=noise(2, 3, 3, 3)), inputs=asked).passed()

    assert result.only_output(noise(2, 3, 9, 30)).shape == (2, 2, 7, 28)
    assert all(len(result.report.validation.sizes[symbol]) > 1 for symbol in ("height", "width"))


def test_samples_of_one_size_are_cropped_to_check_another(tmp_path):
    path = saved(tmp_path, CONVOLUTION, w=noise(2, 3, 3, 3))
    result = convert(path, {"x": noise(9, 3, 20, 20)}, inputs="x[batch,3,h,w]").passed()
    assert result.report.validation.sizes == {"h": [14, 20], "w": [14, 20]}


@pytest.mark.parametrize("asked", ["x[1,3,height,width]", "x[1,3,32,32]"])
def test_a_size_that_the_weights_depend_on_cannot_change(tmp_path, asked):
    graph = "g (float[1, 3, 4, 4] x) => (float[1, 2] y) { f = Flatten(x) y = MatMul(f, w) }"
    convert(saved(tmp_path, graph, w=noise(48, 2)), inputs=asked).failed("invalid_options", "cannot become")
