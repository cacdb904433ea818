"""The size of a reduced model and its latency on a CPU, beside the full model's."""

import statistics
import time
from pathlib import Path

import onnx_ir as ir

from modelkiln.contract.report import ModelFigures, Optimisation, Reduction
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.onnx_runner import open_session, session_settings
from modelkiln.conversion.core.tensors import Tensors

_MOST_RUNS = 15
_SECONDS = 2


def figures_beside(full: tuple[ir.Model, Path], reduced: tuple[ir.Model, Path], feed: Tensors) -> Optimisation | None:
    """Time both with ONNX Runtime's usual settings. They take turns, so that both meet the same disturbances."""
    times: list[list[float]] = [[], []]
    try:
        sessions = [open_session(path, session_settings()) for _, path in (full, reduced)]
    except RunError:  # It has few kernels for bfloat16.
        return None
    while len(times[0]) < 2 or (len(times[0]) <= _MOST_RUNS and sum(map(sum, times)) < _SECONDS):
        for session, own in zip(sessions, times, strict=True):
            started = time.perf_counter()
            session.run(None, feed)
            own.append(time.perf_counter() - started)
    before, after = (
        ModelFigures(
            nodes=sum(1 for _ in model.graph.all_nodes()),
            bytes=onnx_files.size_of(path),
            latency_ms=round(1000 * statistics.median(own[1:]), 4),  # The first run allocates.
        )
        for (model, path), own in zip((full, reduced), times, strict=True)
    )
    return Optimisation(before=before, after=after, timed_shapes={name: list(x.shape) for name, x in feed.items()})


def about_speed(reduction: Reduction) -> list[str]:
    """A sentence on a reduced model that is slower on a CPU than the full one."""
    figures = reduction.figures
    if reduction.precision == "fp32" or not figures or figures.after.latency_ms <= figures.before.latency_ms:
        return []
    slower = (
        f"On this CPU, {reduction.artifact} takes {figures.after.latency_ms:.3g} ms, while model.onnx takes only "
        f"{figures.before.latency_ms:.3g} ms."
    )
    advice = 'It is made for TensorRT. For a CPU, send {"precision": "int8", "target": "cpu"}.'
    return [f"{slower} {advice}" if reduction.target == "tensorrt" else slower]
