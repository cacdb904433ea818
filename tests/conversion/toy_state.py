"""Small models with state. Each original is a few lines of NumPy, and each export is a graph written as text."""

import numpy as np
import onnx
import onnx_ir as ir

from modelkiln.contract.report import TensorSpec
from modelkiln.conversion import pipeline
from modelkiln.conversion.core.original import Original
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.state import State
from modelkiln.conversion.sources.interface import Export, Exporter, Source
from tests.onnx_models import saved
from tests.support import convert, noise


class NumpyOriginal(Original):
    def __init__(self, step, first, signature):
        self.step, self.first, self.signature = step, first, signature
        self.reset()

    def reset(self):
        self.state = self.first

    def run(self, feed, names):
        y, *self.state = self.step(feed["x"], *self.state)
        return {"y": np.asarray(y, np.float32)}


class TextExporter(Exporter):
    def __init__(self, text, weights):
        self.text, self.weights = text, weights

    def choose_opset(self, asked):
        return 18

    def export(self, shapes, opset, steps, exposed=()):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {self.text}')
        model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in self.weights.items())
        return Export(ir.from_proto(model))


def converted_toy(tmp_path, monkeypatch, step, first, text, initial=None, samples=None, weights=None, **options):
    """`step(x, *state)` gives y and the next state. The graph takes x and the state, and gives the same."""
    graph = onnx.parser.parse_graph(text)
    x, y = (
        [size.dim_param or size.dim_value for size in end[0].type.tensor_type.shape.dim]
        for end in (graph.input, graph.output)
    )
    state = [
        State(
            given.name,
            made.name,
            value,
            [size.dim_param or size.dim_value for size in given.type.tensor_type.shape.dim],
        )
        for given, made, value in zip(graph.input[1:], graph.output[1:], initial or first, strict=True)
    ]
    specs = [[TensorSpec(name=name, dtype="float32", shape=shape)] for name, shape in (("x", x), ("y", y))]
    source = Source(NumpyOriginal(step, first, Signature(*specs, state=state)), TextExporter(text, weights or {}))
    monkeypatch.setattr(pipeline, "load_source", lambda _found, _context: source)
    return convert(saved(tmp_path, "g (float[1] x) => (float[1] y) { y = Identity(x) }"), samples, **options)


PAIR = [noise(1, 4, seed=1), noise(1, 4, seed=2)]
TWO_PIECES = """g (float[1,4] x, float[1,4] a, float[1,4] b) => (float[1,4] y, float[1,4] a2, float[1,4] b2) {{
    sum = Add(x, a)  new_a = Tanh(sum)  new_b = Sub(a, x)  y = Mul(new_a, b)  a2 = Identity({})  b2 = Identity({})
}}"""


def two_pieces(x, a, b):
    return np.tanh(x + a) * b, np.tanh(x + a), a - x


def delay_line(length, lost=None):
    """The output has the newest frame and the oldest. A fault may lose what passes one place in the middle."""
    keep = ", ".join("0" if at == lost else "1" for at in range(length))
    text = f"""g (float[1,1] x, float[1,{length}] line) => (float[1,1] y, float[1,{length}] next) {{
        zero = Constant<value_ints=[0]>()  one = Constant<value_ints=[1]>()  end = Constant<value_ints=[9999]>()
        keep = Constant<value=float[{length}] {{{keep}}}>()
        oldest = Slice(line, zero, one, one)  rest = Slice(line, one, end, one)  two = Constant<value_ints=[-1]>()
        newest = Slice(line, two, end, one)  both = Add(oldest, newest)  y = Add(both, x)
        moved = Concat<axis=1>(rest, x)  next = Mul(moved, keep)
    }}"""

    def step(x, line):
        return x + line[:, :1] + line[:, -1:], np.concatenate([line[:, 1:], x], 1)

    return step, [np.zeros((1, length), np.float32)], text


def warm_up(limit, later="Neg"):
    text = f"""g (float[1,4] x, int64 count) => (float[1,4] y, int64 next) {{
        one = Constant<value_int=1>()  limit = Constant<value_int={limit}>()  next = Add(count, one)
        early = Less(count, limit)  late = {later}(x)  y = Where(early, x, late)
    }}"""
    return lambda x, count: (x if count < limit else -x, count + 1), [np.array(0)], text


GROWING = """g (float[1,1] x, float[1,past_length] past) => (float[1,1] y, float[1,length] all) {
    axes = Constant<value_ints=[1]>()  all = Concat<axis=1>(past, x)  y = ReduceMean(all, axes)
}"""


def history(x, past):
    whole = np.concatenate([past, x], 1)
    return whole.mean(1, keepdims=True), whole
