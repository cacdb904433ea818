"""Run an ONNX model in ONNX Runtime, within a time limit."""

import re
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from modelkiln.contract.errors import gist
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory, RunTimeout
from modelkiln.conversion.core.tensors import Tensors

_FATAL_ONLY = 4
_ALLOCATION_FAILED = re.compile("Failed to allocate|bad_alloc")
# Status codes, scratch paths, and the C++ source line and signature that an error was raised in.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status code returned |/onnxruntime_src/\S+ .*?\)(?: const)? "
    r"|Load model from .*? failed:"
)
_TIMED_RUNS = 9
_TIMING_SECONDS = 0.05
_SLOW_SECONDS = 0.3  # A run that takes so long gains little from a warm session, and is not repeated to time it.


def session_settings() -> onnxruntime.SessionOptions:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = _FATAL_ONLY
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # The original needs the cores too.
    return settings


def open_session(path: Path, settings: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    try:
        return onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        kind = RunOutOfMemory if _ALLOCATION_FAILED.search(str(error)) else RunError
        raise kind(f"ONNX Runtime cannot load it: {_explained(error)}") from error


class OnnxRunner:
    """A runner for an ONNX file. It has ONNX Runtime's optimisations, as users will run it, unless `literal`."""

    def __init__(self, path: Path, seconds: float, *, literal: bool = False) -> None:
        settings = session_settings()
        settings.enable_cpu_mem_arena = False  # An arena would keep the largest trial's memory to the end.
        # Without this, eight-bit products saturate on processors that lack VNNI.
        settings.add_session_config_entry("session.x64quantprecision", "1")
        if literal:
            settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._seconds = seconds
        self._durations: dict[str, float] = {}  # The seconds that the first run took, by its inputs' shapes.
        self._session = open_session(path, settings)

    def reset(self) -> None:
        """An ONNX graph keeps nothing between calls."""

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        control = onnxruntime.RunOptions()
        control.log_severity_level = _FATAL_ONLY
        timer = threading.Timer(self._seconds, setattr, (control, "terminate", True))
        timer.start()
        start = time.perf_counter()
        try:
            results = self._session.run(list(names), feed, control)
        except Exception as error:
            if control.terminate:
                raise RunTimeout(f"it had not finished after {self._seconds:g} seconds") from error
            kind = RunOutOfMemory if _ALLOCATION_FAILED.search(str(error)) else RunError
            raise kind(_explained(error)) from error
        finally:
            timer.cancel()
        self._durations.setdefault(_shapes_of(feed), time.perf_counter() - start)
        return {name: np.asarray(result) for name, result in zip(names, results, strict=True)}

    @property
    def output_names(self) -> list[str]:
        return [output.name for output in self._session.get_outputs()]

    def shapes(self) -> dict[str, list[int | None]]:
        """The shapes of the inputs and outputs as ONNX Runtime reports them, after its own inference."""
        tensors = (*self._session.get_inputs(), *self._session.get_outputs())
        return {
            each.name: [size if isinstance(size, int) and size >= 0 else None for size in each.shape]
            for each in tensors
        }

    def latency_ms(self, feed: Tensors, names: Sequence[str]) -> float:
        if _shapes_of(feed) not in self._durations:
            OnnxRunner.run(self, feed, names)  # It warms the session up, and shows that the run ends.
        if (seconds := self._durations[_shapes_of(feed)]) >= _SLOW_SECONDS:
            return round(1000 * seconds, 4)
        return median_ms(lambda: self._session.run(list(names), feed))


def median_ms(run: Callable[[], object], *, most: int = _TIMED_RUNS, seconds: float = _TIMING_SECONDS) -> float:
    times: list[float] = []
    while len(times) < most and sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return round(1000 * statistics.median(times), 4)


def _shapes_of(feed: Tensors) -> str:
    return repr(sorted((name, np.shape(array)) for name, array in feed.items()))


def _explained(error: Exception) -> str:
    return gist(Exception(_NOISE.sub("", str(error))))
