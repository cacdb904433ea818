import numpy as np

from tests.probes.onnx_uploads import upload
from tests.probes.probe import probe
from tests.support import noise


@probe(warned="h0")
def optional_initial_state(folder):
    """A recurrent layer's state has zeros for a default, and its weights are not listed."""
    graph = """g (float[T, 1, 2] x, float[1, 1, 3] h0) => (float[1, 1, 3] h)
        { all, h = RNN<hidden_size = 3>(x, w, r, "", "", h0) }"""
    feeds = [{"x": noise(4, 1, 2), "h0": noise(1, 1, 3)}]
    return upload(folder, graph, feeds, w=noise(1, 3, 2), r=noise(1, 3, 3), h0=np.zeros((1, 1, 3), np.float32))


@probe
def likelihood_with_an_ignored_index(folder):
    """A mean loss as the product, with tokens of -100 left out."""
    graph = """g (float[N, 5] log_p, int64[N] tokens) => (float loss)
        { loss = NegativeLogLikelihoodLoss<ignore_index = -100>(log_p, tokens) }"""
    return upload(folder, graph, [{"log_p": noise(3, 5), "tokens": np.int64([4, -100, 0])}])


@probe
def old_resize_up_and_down(folder):
    """Resize of opset 10 that stretches one axis and shrinks the other, by factors that rarely round apart."""
    graph = "g (float[1, 1, H, W] x) => (float[1, 1, P, Q] y) <float[4] s = {1, 1, 2, 0.5}> { y = Resize(x, s) }"
    return upload(folder, graph, [{"x": noise(1, 1, size, size + 2)} for size in (1, 4, 9)], opset=10)


@probe
def old_clip_far_out(folder):
    """Bounds in attributes, beyond all ordinary values."""
    graph = "g (float[1, 4] x) => (float[1, 4] y) { y = Clip<min = -40000.0, max = 90000.0>(x) }"
    return upload(folder, graph, [{"x": np.float32([[-1e5, 1e5, np.inf, 3]])}], opset=9)


@probe
def shape_as_an_output_at_a_fixed_batch(folder):
    """An output that holds the batch's size."""
    graph = "g (float[1, 4] x) => (float[1, 4] y, int64[2] size) { y = Relu(x) size = Shape(x) }"
    return upload(folder, graph, [{"x": noise(1, 4)}])


@probe
def edges_and_nodes(folder):
    """A graph network, whose edges are as many as they like and point into its nodes."""
    graph = """g (float[?, 3] nodes, int64[?] source, int64[?] target) => (float[?, 3] y)
        { a = Gather(nodes, source) b = Gather(nodes, target) y = Mul(a, b) }"""
    feeds = [{"nodes": noise(3, 3), "source": np.int64([0, 2, 2, 1, 0]), "target": np.int64([1, 1, 0, 2, 0])}]
    return upload(folder, graph, feeds)
