import numpy as np
import onnx
import pytest

from tests.onnx_models import saved
from tests.support import convert, noise

UNTIDY = """g (float[N, 8, 8, 3] x) => (float[N, 4, 6, 6] y) {
    first = Transpose<perm = [0, 3, 1, 2]>(x)
    kernel = Transpose<perm = [3, 2, 0, 1]>(w)
    a = Conv(first, kernel)
    b = BatchNormalization(a, scale, bias, mean, variance)
    c = Transpose<perm = [0, 2, 3, 1]>(b)
    d = Relu(c)
    e = Identity(d)
    unused = Exp(e)
    y = Transpose<perm = [0, 3, 1, 2]>(e)
}"""


def untidy(folder):
    statistics = {
        name: np.abs(noise(4, seed=seed)) + 0.5 for seed, name in enumerate(("scale", "bias", "mean", "variance"))
    }
    return saved(folder, UNTIDY, w=noise(3, 3, 3, 4), **statistics)


def test_constants_and_batch_norms_are_folded_and_the_report_has_the_figures(tmp_path):
    result = convert(untidy(tmp_path)).passed()

    assert result.operators == ["Transpose", "Conv", "Relu"]
    figures = result.report.optimisation
    assert (figures.before.nodes, figures.after.nodes) == (8, 3)
    assert min(figures.before.latency_ms, figures.after.latency_ms, figures.before.bytes, figures.after.bytes) > 0
    assert [entry.domain for entry in result.model.opset_import] == [""]


def test_it_can_be_switched_off(tmp_path):
    result = convert(untidy(tmp_path), optimize=False).passed()
    assert ("BatchNormalization" in result.operators, result.report.optimisation) == (True, None)


def test_folding_does_not_inflate_the_file(tmp_path):
    graph = """g (float[N, 64] x) => (float[N, 4000] y) <int64[2] times = {1, 1000}> {
        turned = Transpose(w)
        hidden = MatMul(x, turned)
        wide = Tile(narrow, times)
        y = MatMul(hidden, wide)
    }"""
    path = saved(tmp_path, graph, w=noise(512, 64), narrow=noise(512, 4))

    result = convert(path).passed()

    assert "Tile" in result.operators
    assert (result.output / "model.onnx").stat().st_size < 1.1 * path.stat().st_size


def test_a_half_precision_model_gets_no_casts(tmp_path):
    graph = "g (float16[N, 3] x) => (float16[N, 3] y) { a = Identity(x) b = Softplus(a) y = MatMul(b, w) }"
    assert convert(saved(tmp_path, graph, w=noise(3, 3).astype(np.float16))).passed().operators == [
        "Softplus",
        "MatMul",
    ]


def test_every_inner_tensor_has_a_shape_even_behind_a_computed_reshape(tmp_path):
    graph = """g (float[N, T, 6] x) => (float[] y) <int64[3] by = {1, 1, 2}, int64[1] two = {2}> {
        own = Shape(x)
        halved = Div(own, by)
        target = Concat<axis = 0>(halved, two)
        pairs = Reshape(x, target)
        y = Softmax(pairs)
    }"""
    model = convert(saved(tmp_path, graph)).passed().model

    shaped = {
        value.name
        for value in (*model.graph.value_info, *model.graph.output)
        if value.type.tensor_type.HasField("shape")
    }
    assert shaped >= {name for node in model.graph.node for name in node.output}
    onnx.checker.check_model(model, full_check=True)


@pytest.mark.parametrize(("first", "left"), [("Relu", []), ("Tanh", ["Pad"])])
def test_padding_joins_a_max_pool_only_where_no_value_is_negative(tmp_path, first, left):
    graph = f"""g (float[N, 2, 7, 7] x) => (float[] y) <int64[8] pads = {{0, 0, 1, 1, 0, 0, 1, 1}}> {{
        a = {first}(x)
        b = Pad(a, pads)
        y = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(b)
    }}"""
    assert convert(saved(tmp_path, graph)).passed().operators == [first, *left, "MaxPool"]


def test_a_transpose_before_flattening_goes_into_the_weights_and_a_mean_becomes_a_pool(tmp_path):
    graph = """g (float[N, 2, 3, 4] x) => (float[] y, float[] z) <int64[2] flat = {-1, 24}> {
        a = Transpose<perm = [0, 2, 3, 1]>(x)
        b = Reshape(a, flat)
        y = MatMul(b, w)
        z = ReduceMean<axes = [-1, 2], keepdims = 0>(x)
    }"""
    result = convert(saved(tmp_path, graph, w=noise(24, 5))).passed()
    assert sorted(result.operators) == ["Flatten", "GlobalAveragePool", "MatMul", "Reshape"]
