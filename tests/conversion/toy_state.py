"""A source with state whose original is a few lines of NumPy, and whose export is whatever the test writes."""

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
from tests.support import convert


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
    def __init__(self, text):
        self.text = text

    def choose_opset(self, asked):
        return 18

    def export(self, shapes, opset, steps, exposed=()):
        return Export(ir.from_proto(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {self.text}')))


def converted_toy(tmp_path, monkeypatch, step, first, text, initial=None, samples=None, **options):
    """`step(x, *state)` gives y and the next state. The graph takes x and the state, and gives the same."""
    graph = onnx.parser.parse_graph(text)
    x, y = ([size.dim_value for size in end[0].type.tensor_type.shape.dim] for end in (graph.input, graph.output))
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
    source = Source(NumpyOriginal(step, first, Signature(*specs, state=state)), TextExporter(text))
    monkeypatch.setattr(pipeline, "load_source", lambda _found, _context: source)
    return convert(saved(tmp_path, "g (float[1] x) => (float[1] y) { y = Identity(x) }"), samples, **options)
