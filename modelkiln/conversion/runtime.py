"""Run an ONNX model in ONNX Runtime, within a time limit."""

import re
import threading
from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime

from modelkiln.contract.errors import gist
from modelkiln.conversion.sources.interface import RunError, RunOutOfMemory, RunTimeout, Tensors

_FATAL_ONLY = 4
_ALLOCATION_FAILED = re.compile("Failed to allocate|bad_alloc")
# Status codes, and the C++ source line and signature that an error was raised in.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status code returned |/onnxruntime_src/\S+ .*?\)(?: const)? "
)


class OnnxRunner:
    """The session has ONNX Runtime's default optimisations, since that is how users will run the model."""

    def __init__(self, model: onnx.ModelProto, seconds: float) -> None:
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = _FATAL_ONLY
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # The original needs the cores too.
        self._seconds = seconds
        try:
            self._session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise RunError(f"ONNX Runtime cannot load it: {_explained(error)}") from error

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        control = onnxruntime.RunOptions()
        control.log_severity_level = _FATAL_ONLY
        timer = threading.Timer(self._seconds, setattr, (control, "terminate", True))
        timer.start()
        try:
            results = self._session.run(list(names), feed, control)
        except Exception as error:
            if control.terminate:
                raise RunTimeout(f"it had not finished after {self._seconds:g} seconds") from error
            kind = RunOutOfMemory if _ALLOCATION_FAILED.search(str(error)) else RunError
            raise kind(_explained(error)) from error
        finally:
            timer.cancel()
        return {name: np.asarray(result) for name, result in zip(names, results, strict=True)}


def _explained(error: Exception) -> str:
    return gist(Exception(_NOISE.sub("", str(error))))
