"""Load an engine, run it and time it. Only this and `cuda` need a GPU."""

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from polygraphy.backend.trt import TrtRunner
from polygraphy.exception import PolygraphyException

from modelkiln.contract.errors import gist
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.engine import cuda
from modelkiln.conversion.engine.build import Build


class EngineRunner:
    """An engine under one of its profiles."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner

    def reset(self) -> None:
        """An engine keeps nothing between calls."""

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        results = self._runner.infer(feed, check_inputs=False)
        return {name: np.array(results[name]) for name in names}  # The runner uses its buffers again.

    def gpu_latency_ms(self, runs: int) -> float:
        stream = self._runner.stream.ptr

        def enqueue() -> None:
            if not self._runner.context.execute_async_v3(stream):
                raise PolygraphyException("TensorRT refused to run the engine again")

        return round(statistics.median(cuda.elapsed_ms(stream, enqueue) for _ in range(runs)), 4)


class LoadedEngine:
    """An engine on the GPU. What fails in it raises `RunError`, unless the machine is at fault."""

    def __init__(self, build: Build, plan: Any) -> None:
        self._build, self._runtime = build, build.trt.Runtime(build.logger)
        # A version-compatible engine has host code, and we have just built this one.
        self._runtime.engine_host_code_allowed = True
        build.messages.clear()
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise self._failure("TensorRT cannot load the engine that it built")

    def is_shape_tensor(self, name: str) -> bool:
        return bool(self._engine.is_shape_inference_io(name))

    @contextlib.contextmanager
    def runner(self, profile: int) -> Iterator[EngineRunner]:
        try:
            with TrtRunner(self._engine, optimization_profile=profile) as runner:
                yield EngineRunner(runner)
        except PolygraphyException as error:
            raise self._failure(gist(error)) from error

    def _failure(self, message: str) -> RunError:
        cuda.raise_machine_fault([*self._build.messages, message])
        return RunError(" ".join([cuda.in_words(message), *self._build.reasons()]))
