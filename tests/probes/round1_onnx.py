import numpy as np

from tests.probes.onnx_uploads import upload
from tests.probes.probe import probe
from tests.support import noise


@probe
def scorer_of_tokens(folder):
    """The cross entropy of each given token is the product, and no sign of training."""
    graph = """g (float[N, 4] h, int64[N] tokens) => (float[N] surprise)
        { logits = MatMul(h, w) surprise = SoftmaxCrossEntropyLoss<reduction = "none">(logits, tokens) }"""
    return upload(folder, graph, [{"h": noise(3, 4), "tokens": np.int64([0, 6, 2])}], w=noise(4, 7))


@probe(warned="threshold")
def input_with_a_default(folder):
    """An input that has an initializer may be overridden, and is no weight."""
    graph = """g (float[N, 4] x, float threshold) => (bool[N, 2] y) { s = MatMul(x, w) y = Greater(s, threshold) }"""
    feeds = [{"x": noise(5, 4), "threshold": np.array(-1, np.float32)}]
    return upload(folder, graph, feeds, w=noise(4, 2), threshold=np.array(0.5, np.float32))


@probe(warned="inference_mode")
def dropout_with_a_declared_switch(folder):
    """The author's own input turns Monte Carlo dropout on."""
    graph = "g (float[N, 4] x, bool sample) => (float[N, 4] y) <float rate = {0.5}> { y = Dropout(x, rate, sample) }"
    return upload(folder, graph, [{"x": noise(2, 4), "sample": np.array(False)}])


@probe(warned="inference_mode")
def generator_with_batch_statistics(folder):
    """Batch norm in training mode on purpose."""
    graph = """g (float[1, 3, 5, 5] x) => (float[1, 3, 5, 5] y)
        { y, a, b = BatchNormalization<training_mode = 1>(x, k, c, m, v) }"""
    k, c, m, v = np.abs(noise(4, 3)) + 0.5
    return upload(folder, graph, [{"x": noise(1, 3, 5, 5)}], k=k, c=c, m=m, v=v)


@probe
def old_softmax_over_flattened_axes(folder):
    """Before opset 13, Softmax flattens everything from its axis on, here at free sizes."""
    graph = "g (float[N, C, T] x) => (float[N, C, T] y) { y = Softmax<axis = 1>(x) }"
    return upload(folder, graph, [{"x": noise(2, 3, 5)}, {"x": noise(1, 1, 4)}, {"x": noise(3, 4, 1)}], opset=11)


@probe
def old_nearest_upsampling(folder):
    """Upsample of opset 9 by a factor that is no whole number."""
    graph = "g (float[1, 1, H, W] x) => (float[1, 1, P, Q] y) <float[4] s = {1, 1, 1.5, 2.5}> { y = Upsample(x, s) }"
    return upload(folder, graph, [{"x": noise(1, 1, size, size + 3)} for size in (2, 5, 6, 21)], opset=9)


@probe
def old_nearest_shrinking(folder):
    """Resize of opset 10 rounds differently when it shrinks."""
    graph = "g (float[N, 1, H, W] x) => (float[N, 1, P, Q] y) <float[4] s = {1, 1, 0.6, 0.3}> { y = Resize(x, s) }"
    return upload(folder, graph, [{"x": noise(2, 1, size, 2 * size)} for size in (5, 10, 17)], opset=10)


@probe
def stream_with_state_first(folder):
    """A state of shape [2, 1, 4] beside a batch of 1, whose first axis is its layers."""
    graph = """g (float[1, 4] x, float[2, 1, 4] state) => (float[1, 4] y, float[2, 1, 4] next)
        { next = Add(state, x) y = ReduceMean<axes = [0], keepdims = 0>(next) }"""
    return upload(folder, graph, [{"x": noise(1, 4), "state": noise(2, 1, 4)}])


@probe
def channels_first_without_a_batch(folder):
    """The first axis holds three colours, each with its own mean."""
    graph = "g (float[3, 4, 4] x) => (float[3, 4, 4] y) { y = Sub(x, mean) }"
    return upload(folder, graph, [{"x": noise(3, 4, 4)}], mean=noise(3, 1, 1))


@probe
def batch_that_mixes_only_on_a_marker(folder):
    """A missing reading is filled with the batch's mean, so rows are independent until one is missing."""
    graph = """g (float[4, 3] x) => (float[4, 3] y) <float missing = {-999}>
        { is = Equal(x, missing) mean = ReduceMax<axes = [0]>(x) y = Where(is, mean, x) }"""
    holed = np.where(noise(4, 3, seed=1) > 0.5, np.float32(-999), noise(4, 3))
    return upload(folder, graph, [{"x": holed}])


@probe
def nan_found_by_comparing_with_itself(folder):
    """`x != x` is the test for NaN that many authors write."""
    graph = "g (float[2, 3] x) => (float[2, 3] y) <float zero = {0}> { ok = Equal(x, x) y = Where(ok, x, zero) }"
    return upload(folder, graph, [{"x": np.float32([[1, np.nan, 2], [np.nan, 0, 3]])}])


@probe
def loop_that_may_not_run(folder):
    """A counted loop whose count is an input, which may be 0 or negative."""
    graph = """g (float[N, 2] x, int64 count) => (float[N, 2] y) <int64 zero = {0}, int64 one = {1}> {
        go = Less(zero, count)
        last, y = Loop("", go, zero, x) <body = body (int64 i, bool was, int64 k, float[N, 2] v)
            => (bool again, int64 next, float[N, 2] w) { next = Add(k, one) w = Sin(v) again = Less(next, count) }>
    }"""
    return upload(folder, graph, [{"x": noise(2, 2), "count": np.array(count)} for count in (3, 0, -2, 1)])


@probe
def zero_padding_before_max_pooling(folder):
    """Padding with zeros is not MaxPool's own padding, which shows only when the border is negative."""
    graph = """g (float[N, 1, 6, 6] x) => (float[N, 1, 4, 4] y)
        <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}, float k = {20}>
        { s = Add(x, k) p = Pad(s, pads) y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(p) }"""
    return upload(folder, graph, [{"x": noise(2, 1, 6, 6) - 40}, {"x": noise(1, 1, 6, 6)}])


@probe
def two_towers(folder):
    """Users and items come in unrelated numbers."""
    graph = """g (float[?, 4] users, int64[?] items) => (float[?, 3] u, float[?, 3] v)
        { u = MatMul(users, w) v = Gather(table, items) }"""
    feeds = [{"users": noise(2, 4), "items": np.int64([1, 4, 4, 0, 2])}]
    return upload(folder, graph, feeds, w=noise(4, 3), table=noise(5, 3))
