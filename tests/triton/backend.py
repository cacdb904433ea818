"""Stands where Triton's ONNX Runtime and TensorRT backends would, since its wheel has only the Python one.

Triton runs this for a configuration that names either platform, so configurations are judged as we write them. It
holds each to the rules in that backend's source: `ValidateInputs` and `ValidateOutputs` in onnxruntime_backend, and
`CompareDimsSupported` in both. For an engine it runs the ONNX model that the test left as model.plan.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton

_TYPES = {"float": "FP32", "float16": "FP16", "double": "FP64"}


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        self.is_an_engine = config["platform"] == "tensorrt_plan"
        path = Path(arguments["model_repository"], arguments["model_version"])
        path /= "model.plan" if self.is_an_engine else "model.onnx"
        self.session = onnxruntime.InferenceSession(str(path / "model.onnx" if path.is_dir() else path))
        for side, ends in (("input", self.session.get_inputs()), ("output", self.session.get_outputs())):
            given = {entry["name"]: entry for entry in config[side]}
            assert given.keys() == {end.name for end in ends}
            for end in ends:
                self.hold_to_the_rules(given[end.name], end, side, is_batched=config["max_batch_size"] > 0)

    def hold_to_the_rules(self, entry, end, side, is_batched):
        element = end.type.removeprefix("tensor(").removesuffix(")")
        assert entry["data_type"] == f"TYPE_{_TYPES.get(element, element.upper())}"
        own = [size if isinstance(size, int) else -1 for size in end.shape]
        given = [-1] * is_batched + (entry["reshape"]["shape"] if "reshape" in entry else entry["dims"])
        if not own:
            assert not self.is_an_engine and set(given) == {1}, "a scalar"
        elif side == "output" and not self.is_an_engine:
            assert given == own, (given, own)
        else:
            assert all(size in (-1, other) for size, other in zip(own, given, strict=True)), (given, own)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        feed = {}
        for end in self.session.get_inputs():
            array = triton.get_input_tensor_by_name(request, end.name).as_numpy()
            array = np.char.decode(array.astype(bytes)).astype(object) if array.dtype == object else array
            feed[end.name] = array if end.shape else array.reshape(())
        results = zip(self.session.get_outputs(), self.session.run(None, feed), strict=True)
        return triton.InferenceResponse([triton.Tensor(end.name, np.atleast_1d(array)) for end, array in results])
