"""Uploads of ONNX graphs. ONNX Runtime, node for node on the file itself, says what they mean."""

import onnxruntime

from tests.onnx_models import saved
from tests.probes.probe import Upload


def upload(folder, graph, feeds, opset=17, options=None, **weights):
    path, settings = saved(folder, graph, opset, **weights), onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, settings)
    names = [output.name for output in session.get_outputs()]
    calls = [(feed, dict(zip(names, session.run(names, feed), strict=True))) for feed in feeds]
    return Upload(path, calls, options or {})
