import numpy as np

from tests.probes.onnx_uploads import upload
from tests.probes.probe import probe
from tests.support import noise


@probe(warned="inference_mode")
def scorer_saved_with_dropout_on(folder):
    """A loss that is a product, in a model whose dropout is on at a rate of 0."""
    graph = """g (float[N, 4] h, int64[N] tokens) => (float[N, 7] logits, float[N] surprise)
        <float rate = {0}, bool on = {1}> { d = Dropout(h, rate, on) logits = MatMul(d, w)
        surprise = SoftmaxCrossEntropyLoss<reduction = "none">(logits, tokens) }"""
    return upload(folder, graph, [{"h": noise(3, 4), "tokens": np.int64([0, 6, 2])}], w=noise(4, 7))


@probe(warned="temperature")
def default_that_is_the_only_initializer(folder):
    """Every initializer is listed as an input, but the only one is a setting."""
    graph = "g (float[N, 4] x, float temperature) => (float[N, 4] y) { s = Div(x, temperature) y = Softmax(s) }"
    feeds = [{"x": noise(2, 4), "temperature": np.array(0.3, np.float32)}]
    return upload(folder, graph, feeds, temperature=np.array(1, np.float32))


@probe
def unused_input(folder):
    """Callers feed an input that the graph ignores."""
    graph = "g (float[1, 4] x, int64[1, 4] token_type_ids) => (float[1, 4] y) { y = Relu(x) }"
    return upload(folder, graph, [{"x": noise(1, 4), "token_type_ids": np.zeros((1, 4), np.int64)}])


@probe(refused="Resize")
def old_resize_by_an_input(folder):
    """Resize of opset 10 with scales that the caller gives, which may shrink."""
    graph = """g (float[1, 1, 10, 10] x, float factor) => (float[1, 1, P, Q] y)
        <float[4] keep = {1, 1, 0, 0}, float[4] scaled = {0, 0, 1, 1}>
        { part = Mul(scaled, factor) scales = Add(keep, part) y = Resize(x, scales) }"""
    feeds = [{"x": noise(1, 1, 10, 10), "factor": np.array(factor, np.float32)} for factor in (0.7, 2.5)]
    return upload(folder, graph, feeds, opset=10)


@probe
def old_scatter_and_clip(folder):
    """Operators whose attributes became inputs, with an infinite bound left out."""
    graph = """g (float[N, 4] x) => (float[N, 6] y) { low = Clip<min = -1.0>(x)
        y = Pad<pads = [0, 1, 0, 1], value = -7.0>(low) }"""
    return upload(folder, graph, [{"x": noise(2, 4) * 1e30}], opset=9)


@probe
def old_hardmax(folder):
    """Hardmax flattens before opset 13, as Softmax does."""
    graph = "g (float[N, 3, 4] x) => (float[N, 3, 4] y) { y = Hardmax<axis = 1>(x) }"
    return upload(folder, graph, [{"x": noise(2, 3, 4)}], opset=11)


@probe
def fixed_batch_with_a_selection(folder):
    """The rows that pass a threshold come out in one list."""
    graph = """g (float[1, 5] x) => (int64[2, K] y) <float k = {30}> { over = Greater(x, k) y = NonZero(over) }"""
    return upload(folder, graph, [{"x": noise(1, 5) * 60}, {"x": noise(1, 5)}])


@probe
def batch_that_mixes_only_on_nan(folder):
    """A NaN takes the value of the row before, which a freed batch must not get wrong."""
    graph = """g (float[3, 2] x) => (float[3, 2] y) <int64[3] before = {0, 0, 1}>
        { gap = IsNaN(x) earlier = Gather(x, before) y = Where(gap, earlier, x) }"""
    return upload(folder, graph, [{"x": np.float32([[1, 2], [np.nan, 3], [4, np.nan]])}])


@probe
def timestamps_in_doubles(folder):
    """Seconds since 1970 in float64, of which only the fraction matters."""
    graph = "g (double[N, 2] t) => (float[N, 2] y) { whole = Floor(t) part = Sub(t, whole) y = Cast<to = 1>(part) }"
    return upload(folder, graph, [{"t": np.float64([[1.7e9 + 0.25, 1.7e9 + 0.75]])}])


@probe
def branch_on_a_large_batch(folder):
    """A graph that takes another path for more than 100 rows."""
    graph = """g (float[N, 2] x) => (float[N, 2] y) <int64[1] k = {100}> { n = Shape<end = 1>(x) many = Greater(n, k)
        y = If(many) <then_branch = t () => (float[N, 2] a) { a = Neg(x) },
        else_branch = e () => (float[N, 2] b) { b = Abs(x) }> }"""
    return upload(folder, graph, [{"x": noise(3, 2)}, {"x": noise(150, 2)}])


@probe
def weights_that_differ_in_the_sign_of_zero(folder):
    """Two constants that compare equal must not be shared."""
    graph = "g (float[N, 1] x) => (float[N, 1] a, float[N, 1] b) { a = Div(x, plus) b = Div(x, minus) }"
    return upload(folder, graph, [{"x": noise(2, 1)}], plus=np.float32([0.0]), minus=np.float32([-0.0]))
