"""Build an engine. TensorRT and TensorRT-RTX share this path: the module is passed in.

Polygraphy's CreateConfig would set the few flags below too. But it picks one of the two builders for the whole process
when it is imported, where we choose for each job, and the `tensorrt-rtx` extra does not bring it.
"""

import contextlib
import gc
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.contract.options import Profile, TensorRTOptions
from modelkiln.contract.report import Obstacle, TensorSpec
from modelkiln.conversion.core.tensors import Tensors

_WITHOUT_A_DRIVER = re.compile(r"cudaError 35|CUDA driver|CUDA initialization", re.IGNORECASE)
_SOURCE_PLACE = re.compile(r"Assertion failed: \S+ |\s*\(?In \w+ at \S+:\d+\)?|^\S+\.cpp:\d+:? (In function \w+:)?\s*")

_log = logging.getLogger(__name__)


class Refused(Exception):
    """The builder does not take the model, because of these obstacles."""

    def __init__(self, obstacles: list[Obstacle]) -> None:
        self.obstacles = obstacles


@dataclass
class Built:
    """A serialised engine, with its inputs and outputs as the builder saw them."""

    plan: Any
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    shape_inputs: list[str]
    timing_cache: bytes = b""


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the collector. Inside our logger it may destroy a TensorRT object, which waits for the caller's lock."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@dataclass
class Build:
    """One run of a builder, with its settings and its log."""

    trt: Any
    name: str  # The builder, with its version.
    options: TensorRTOptions
    on_progress: Callable[[float], None]
    messages: list[str] = field(default_factory=list)  # What it has logged that may explain a failure.

    def __post_init__(self) -> None:
        self.logger = _logger(self.trt, self.messages, has_gpu=not self.options.check)
        self.trt.init_libnvinfer_plugins(self.logger, "")

    @_without_garbage_collection()
    def run(
        self, model: Path, profiles: Sequence[tuple[Profile, Sequence[Tensors]]], timing_cache: bytes | None
    ) -> Built:
        """Build for the profiles, each of which comes with its trials' feeds. Raises `Refused`."""
        trt, builder = self.trt, self.trt.Builder(self.logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self.logger)
        if not parser.parse_from_file(str(model)):  # Parsing bytes would miss external weights.
            raise Refused(
                [self._obstacle(parser.get_error(number)) for number in range(parser.num_errors)] or self._logged()
            )
        inputs = [network.get_input(number) for number in range(network.num_inputs)]
        outputs = [network.get_output(number) for number in range(network.num_outputs)]
        config = self._config(builder)
        for profile, feeds in profiles:
            config.add_optimization_profile(self._profile(builder, inputs, profile, feeds))
        cache = None if timing_cache is None else _attach_cache(config, timing_cache)
        self.messages.clear()
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise Refused(self._logged())
        shape_inputs = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
        serialised = b"" if cache is None else bytes(config.get_timing_cache().serialize())
        return Built(plan, list(map(self._spec, inputs)), list(map(self._spec, outputs)), shape_inputs, serialised)

    def _config(self, builder: Any) -> Any:
        trt, options, config = self.trt, self.options, builder.create_builder_config()
        self._monitor = config.progress_monitor = _monitor(trt, self.on_progress)  # The bindings keep no reference.
        if not options.tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        if options.workspace_bytes:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_bytes)
        if options.version_compatible and not options.check:  # TensorRT-RTX fails on it.
            config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        if options.hardware_compatibility:
            config.hardware_compatibility_level = getattr(
                trt.HardwareCompatibilityLevel, options.hardware_compatibility.upper()
            )
        return config

    def _profile(self, builder: Any, inputs: list[Any], given: Profile, feeds: Sequence[Tensors]) -> Any:
        profile = builder.create_optimization_profile()
        for tensor in inputs:
            span = given.get(tensor.name)
            if tensor.is_shape_tensor and feeds and tensor.name in feeds[0]:  # The trials have no state.
                profile.set_shape_input(tensor.name, *range_of_values(tensor.name, feeds))
            elif span:
                (profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape)(
                    tensor.name, span.min, span.opt, span.max
                )
        return profile

    def _spec(self, tensor: Any) -> TensorSpec:
        shape = [size if size >= 0 else None for size in tensor.shape]
        return TensorSpec(name=tensor.name, dtype=np.dtype(self.trt.nptype(tensor.dtype)).name, shape=shape)

    def _obstacle(self, error: Any) -> Obstacle:
        said = _tidied(error.desc())
        reason = "The parser does not support this operator." if said in ("false", "") else said
        return Obstacle(
            node=error.node_name(), operator=error.node_operator() or None, reason=reason, stops=[self.name]
        )

    def _logged(self) -> list[Obstacle]:
        reasons = self.reasons() or ["It gave no reason."]
        return [Obstacle(node="", operator=None, reason=reason, stops=[self.name]) for reason in reasons]

    def reasons(self) -> list[str]:
        """The first few things that it has logged about a failure."""
        return list(dict.fromkeys(map(_tidied, self.messages)))[:3]


def range_of_values(name: str, feeds: Sequence[Tensors]) -> tuple[list[int], list[int], list[int]]:
    """A shape input's min, opt and max over a profile's trials, the second of which is at opt."""
    seen = np.array([feed[name].ravel() for feed in feeds])
    return seen.min(0).tolist(), seen[1].tolist(), seen.max(0).tolist()


def _tidied(message: str) -> str:
    return " ".join(_SOURCE_PLACE.sub("", message).split())[:400]


def _attach_cache(config: Any, content: bytes) -> Any:
    """Attach a timing cache, which has to stay alive through the build. One that TensorRT refuses is replaced."""
    for start in (content, b""):
        cache = config.create_timing_cache(start)
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
    return None


def _logger(trt: Any, messages: list[str], *, has_gpu: bool) -> Any:
    """A logger that keeps errors in `messages`, since a build's reason for failing goes nowhere else."""
    skipped_tactics: list[str] = []

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) > int(trt.ILogger.WARNING) or (not has_gpu and _WITHOUT_A_DRIVER.search(message)):
                return
            _log.warning("TensorRT: %s", message)
            if "Device memory is insufficient" in message:  # It explains a failure only if no tactic is left.
                skipped_tactics.append(message)
            elif int(severity) <= int(trt.ILogger.ERROR):
                messages.extend([message, *(skipped_tactics[-1:] if "any implementation" in message else [])])

    return Logger()


def _monitor(trt: Any, on_progress: Callable[[float], None]) -> Any:
    phases: dict[str, list[int]] = {}  # Steps done and steps in all, the outermost first.

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, name: str, _parent: str | None, steps: int) -> None:
            phases[name] = [0, max(steps, 1)]

        def phase_finish(self, name: str) -> None:
            phases.pop(name, None)

        def step_complete(self, name: str, step: int) -> bool:
            phases.get(name, [0])[0] = step + 1
            fraction = 0.0
            for done, steps in reversed(phases.values()):
                fraction = min((done + fraction) / steps, 1)
            on_progress(fraction)
            return True  # A cancelled job's process is killed, which does not wait for a step to end.

    return Monitor()
