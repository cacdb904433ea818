import numpy as np

from tests.probes.onnx_uploads import upload
from tests.probes.probe import probe
from tests.support import noise


@probe(warned="prior")
def default_that_is_a_list(folder):
    """The only initializer is a class prior that callers may override."""
    graph = "g (float[N, 3] x, float[3] prior) => (float[N, 3] y) { s = Add(x, prior) y = Softmax(s) }"
    return upload(folder, graph, [{"x": noise(2, 3), "prior": np.float32([2, 0, -1])}], prior=np.zeros(3, np.float32))


@probe
def dropout_with_its_mask_as_an_output(folder):
    """Dropout that is off still gives a mask."""
    graph = "g (float[N, 3] x) => (float[N, 3] y, bool[N, 3] kept) { y, kept = Dropout(x) }"
    return upload(folder, graph, [{"x": noise(2, 3)}])


@probe(warned="inference_mode")
def running_statistics_as_explicit_state(folder):
    """An online normaliser that takes its statistics and gives the next ones."""
    graph = """g (float[8, 3] x, float[3] mean, float[3] variance) => (float[8, 3] y, float[3] m, float[3] v)
        { y, m, v = BatchNormalization<training_mode = 1>(x, k, c, mean, variance) }"""
    feed = {"x": noise(8, 3), "mean": noise(3), "variance": np.float32([1, 2, 3])}
    made = upload(folder, graph, [{name: array.copy() for name, array in feed.items()}], k=noise(3), c=noise(3, seed=1))
    return type(made)(made.path, [(feed, made.calls[0][1])])


@probe
def input_that_is_also_an_output(folder):
    """A graph that hands its ids back beside the scores."""
    graph = "g (float[1, 3] x, int64[1] id) => (float[1, 3] y, int64[1] id) { y = Tanh(x) }"
    return upload(folder, graph, [{"x": noise(1, 3), "id": np.int64([2**40 + 1])}])


@probe
def old_top_k_and_slice(folder):
    """Attributes that became inputs, with ties and an end beyond the length."""
    graph = """g (float[N, T] x) => (float[N, 2] best, int64[N, 2] places)
        { tail = Slice<starts = [-5], ends = [1000], axes = [1]>(x) best, places = TopK<k = 2>(tail) }"""
    return upload(folder, graph, [{"x": np.ones((1, 3), np.float32)}, {"x": noise(2, 9)}], opset=9)


@probe
def old_roi_align(folder):
    """RoiAlign shifts its boxes by half a pixel from opset 16 on."""
    graph = """g (float[1, 1, 8, 8] x, float[R, 4] boxes, int64[R] pictures) => (float[R, 1, 2, 2] y)
        { y = RoiAlign<output_height = 2, output_width = 2>(x, boxes, pictures) }"""
    feed = {"x": noise(1, 1, 8, 8), "boxes": np.float32([[1, 1, 5, 6], [3, 3, 3, 3]]), "pictures": np.int64([0, 0])}
    return upload(folder, graph, [feed], opset=11)


@probe
def mean_of_half_precision_pixels(folder):
    """A float16 graph with a sum that is near the type's limit."""
    graph = "g (float16[1, 3, 16, 16] x) => (float16[1, 3, 1, 1] y) { y = ReduceMean<axes = [2, 3]>(x) }"
    return upload(folder, graph, [{"x": np.full((1, 3, 16, 16), 255, np.float16)}])


@probe
def fixed_batch_read_as_a_number(folder):
    """The batch of 2 is a pair of sentences, and only a large gap between them shows it."""
    graph = """g (float[2, 3] x) => (float[2, 3] y) <int64[2] other = {1, 0}, float k = {500}>
        { swapped = Gather(x, other) gap = Sub(swapped, x) far = Greater(gap, k) y = Where(far, swapped, x) }"""
    return upload(folder, graph, [{"x": np.float32([[0, 900, 1], [800, 2, 3]])}])
