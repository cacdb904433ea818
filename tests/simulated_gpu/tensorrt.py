"""Stands where `tensorrt` would: TensorRT-RTX parses and builds, and ONNX Runtime runs the model that was parsed.

Files beside it change what it does. `gain` multiplies every result, and `complaint` fails every build with that error.
"""

import ctypes
from pathlib import Path

import numpy as np
import tensorrt_rtx as rtx

from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.precision.half_precision import twin_runner

__version__ = "11.4.0"
_parsed = {}


def __getattr__(name):
    return getattr(rtx, name)


def _setting(name):
    path = Path(__file__).with_name(name)
    return path.read_text() if path.exists() else ""


class _WithoutTheMissingDriver(rtx.ILogger):
    def __init__(self, logger):
        super().__init__()
        self.logger = logger

    def log(self, severity, message):
        if "cuda" not in message.lower():
            self.logger.log(severity, message)


class Builder(rtx.Builder):
    def __init__(self, logger):
        self.filter = _WithoutTheMissingDriver(logger)
        super().__init__(self.filter)

    def build_serialized_network(self, network, config):
        if complaint := _setting("complaint"):
            return self.filter.logger.log(rtx.ILogger.ERROR, complaint)
        _parsed["inputs"] = [network.get_input(at) for at in range(network.num_inputs)]
        _parsed["outputs"] = [network.get_output(at) for at in range(network.num_outputs)]
        _parsed["network"] = network  # It owns those tensors.
        return super().build_serialized_network(network, config)


class OnnxParser(rtx.OnnxParser):
    def parse_from_file(self, path):
        _parsed["path"] = Path(path)
        return super().parse_from_file(path)


class Runtime:
    def __init__(self, _logger):
        pass

    def deserialize_cuda_engine(self, _plan):
        return ICudaEngine()


class ICudaEngine:
    streamable_weights_size = 0

    def __init__(self):
        self.runner = twin_runner(onnx_files.load(_parsed["path"]), 60)
        self.inputs, self.outputs = ([tensor.name for tensor in _parsed[side]] for side in ("inputs", "outputs"))
        self.tensors = {tensor.name: tensor for tensor in (*_parsed["inputs"], *_parsed["outputs"])}
        self.num_io_tensors = len(self.tensors)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return rtx.TensorIOMode.INPUT if name in self.inputs else rtx.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return self.tensors[name].dtype

    def get_tensor_format(self, _name, _profile=0):
        return rtx.TensorFormat.LINEAR

    def is_shape_inference_io(self, name):
        return self.tensors[name].is_shape_tensor

    def create_execution_context(self):
        return IExecutionContext(self)


class IExecutionContext:
    active_optimization_profile = 0

    def __init__(self, engine):
        self.engine, self.shapes, self.addresses, self.allocator = engine, {}, {}, None

    def set_optimization_profile_async(self, _profile, _stream):
        return True

    def get_tensor_shape(self, name):
        return self.shapes.get(name)

    def set_input_shape(self, name, shape):
        self.shapes[name] = tuple(shape)
        return True

    def get_tensor_address(self, name):
        return self.addresses.get(name)

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def set_output_allocator(self, _name, allocator):
        self.allocator = allocator
        return True

    def execute_async_v3(self, _stream):
        engine = self.engine
        feed = {name: np.empty(self.shapes[name], rtx.nptype(engine.get_tensor_dtype(name))) for name in engine.inputs}
        for name, array in feed.items():
            ctypes.memmove(array.ctypes.data, self.addresses[name], array.nbytes)
        for name, exact in engine.runner.run(feed, engine.outputs).items():
            result = np.array(exact * float(_setting("gain") or 1), exact.dtype, order="C")
            place = self.allocator.reallocate_output(name, 0, result.nbytes, 1)
            ctypes.memmove(place, result.ctypes.data, result.nbytes)
            self.allocator.notify_shape(name, result.shape)
        return True
