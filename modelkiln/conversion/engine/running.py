"""Load an engine and run it. This is the only code that needs a GPU."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from polygraphy.backend.trt import TrtRunner
from polygraphy.exception import PolygraphyException

from modelkiln.contract.errors import gist
from modelkiln.conversion.sources.interface import RunError, Tensors


class EngineRunner:
    def __init__(self, runner: Any) -> None:
        self._runner = runner

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        results = self._runner.infer(feed, check_inputs=False)
        return {name: np.array(results[name]) for name in names}  # The runner uses its buffers again.


@contextlib.contextmanager
def loaded(trt: Any, logger: Any, plan: Any, profile: int) -> Iterator[EngineRunner]:
    """Raises `RunError`."""
    runtime = trt.Runtime(logger)
    runtime.engine_host_code_allowed = True  # A version-compatible engine has some, and we have just built this one.
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise RunError("TensorRT cannot load the engine that it built")
    try:
        with TrtRunner(engine, optimization_profile=profile) as runner:
            yield EngineRunner(runner)
    except PolygraphyException as error:
        raise RunError(gist(error)) from error
