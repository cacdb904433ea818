"""The `engine` step: build from a finished conversion's artifacts, and check the engine against the original."""

import time
from collections.abc import Callable
from importlib import import_module

from modelkiln.contract.errors import REPORT_IT, ModelkilnError, gist, listed
from modelkiln.contract.report import Obstacle, Report, Validation
from modelkiln.contract.steps import ENGINE, INITIAL_STATE, TIMING_CACHE, TRIALS, StageStarted, StepRequest, Workspace
from modelkiln.conversion.check.approximation import approximated_outputs
from modelkiln.conversion.check.strictness import strict_failure
from modelkiln.conversion.core import onnx_files, trial_files
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.state import State
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.core.trial import Trial, calls_of
from modelkiln.conversion.engine import cuda
from modelkiln.conversion.engine.build import Build, Built, Refused, range_of_values
from modelkiln.conversion.engine.readiness import ONLY_RTX_LACKS, TENSORRT
from modelkiln.conversion.engine.verification import verify

_ONNX_IS_KEPT = "The validated ONNX model is among the job's artifacts."


def build_engine(
    request: StepRequest, workspace: Workspace, report: Report, announce: Callable[[StageStarted], None]
) -> None:
    options, engine = request.options.engine, report.engine
    assert options and engine
    announce(StageStarted(stage="build", progress=0))
    build = _builder(request, announce)
    engine.builder, engine.built = build.name, False
    trials = [trial_files.read(workspace.upload / TRIALS, numbers) for numbers in engine.trials]
    feeds = [[call.feed for call in calls_of(own)] for own in trials] or [[] for _ in engine.profiles]
    cache, started = workspace.upload / TIMING_CACHE, time.monotonic()
    try:
        timings = None if options.check else cache.read_bytes() if cache.exists() else b""
        built = build.run(workspace.upload / engine.built_from, list(zip(engine.profiles, feeds, strict=True)), timings)
    except Refused as refusal:
        if not options.check:
            cuda.raise_machine_fault(build.messages)
        _record_refusal(refusal.obstacles, build.name, options.check, report)
        return
    engine.built, engine.build_seconds = True, round(time.monotonic() - started, 2)
    engine.inputs, engine.outputs, engine.shape_inputs = built.inputs, built.outputs, built.shape_inputs
    _report_unplanned_ranges(built.shape_inputs, feeds, report)
    if not options.check:
        announce(StageStarted(stage="verify"))
        _verify_and_deliver(request, build, built, trials, report, workspace)


def _builder(request: StepRequest, announce: Callable[[StageStarted], None]) -> Build:
    options, shown = request.options.engine, 0.0
    assert options

    def on_progress(fraction: float) -> None:
        nonlocal shown
        if round(fraction, 2) > shown:
            shown = round(fraction, 2)
            announce(StageStarted(stage="build", progress=shown))

    name, module, extra = (
        ("TensorRT-RTX", "tensorrt_rtx", "tensorrt-rtx") if options.check else ("TensorRT", "tensorrt", "tensorrt")
    )
    try:
        trt = import_module(module)
    except ImportError as error:
        hint = f"Install modelkiln[{extra}] on the machine that builds engines. {_ONNX_IS_KEPT}"
        message = f"{name} cannot be loaded: {gist(error)}"
        raise ModelkilnError("tensorrt_unavailable", message, hint, machine_fault=not options.check) from error
    if not options.check:
        cuda.start()
    return Build(trt, f"{name} {trt.__version__}", options, on_progress)


def _report_unplanned_ranges(shape_inputs: list[str], feeds: list[list[Tensors]], report: Report) -> None:
    """State the range of each shape input that is not in the profiles, and so has the trials' values."""
    assert report.engine
    for profile, own in zip(report.engine.profiles, feeds, strict=True):
        for name in (name for name in shape_inputs if own and name in own[0] and name not in profile):
            low, _, high = range_of_values(name, own)
            report.warnings.append(
                f"The values of {name} decide a shape, and the engine takes only those from {low} to {high}. "
                "To widen that range, set `tensorrt.profiles` or send `samples`."
            )


def _record_refusal(obstacles: list[Obstacle], builder: str, is_a_trial: bool, report: Report) -> None:
    """Record the obstacles and raise, unless a trial build was stopped only by what TensorRT itself has."""
    assert report.readiness
    known = report.readiness.obstacles
    only_for_rtx = {obstacle.node for obstacle in known if TENSORRT not in obstacle.stops}
    report.readiness.obstacles += [
        each for each in obstacles if each.node not in {entry.node for entry in known if entry.node}
    ]
    named = listed(
        (f"{each.operator} at {each.node}: {each.reason}" if each.operator else each.reason for each in obstacles),
        limit=4,
    )
    if is_a_trial and all(each.operator in ONLY_RTX_LACKS or each.node in only_for_rtx for each in obstacles):
        lacking = listed(dict.fromkeys(str(each.operator) for each in obstacles))
        report.warnings.append(f"The trial build is inconclusive: {builder} lacks {lacking}, which TensorRT has.")
        return
    report.readiness.ready = False
    doubt = " This was only a trial build, and TensorRT itself may still accept the model." if is_a_trial else ""
    raise ModelkilnError(
        "engine_build_failed",
        f"{builder} refuses the model. {named}",
        f"Replace the nodes in `report.readiness`, or cut them off with `inputs` or `outputs`.{doubt} {_ONNX_IS_KEPT}",
        obstacles=[obstacle.model_dump() for obstacle in obstacles],
    )


def fed_back_shapes(report: Report, workspace: Workspace) -> InputShapes:
    """The inputs that the trials have, and the state that is fed back."""
    shapes = {spec.name: [size or "" for size in spec.shape or ()] for spec in report.inputs}
    initial = trial_files.read_arrays(workspace.upload / INITIAL_STATE) if report.state else {}
    state = [State(pair.input, pair.output, initial[pair.input], shapes.pop(pair.input)) for pair in report.state]
    return InputShapes(shapes, state=state)


def _verify_and_deliver(
    request: StepRequest,
    build: Build,
    built: Built,
    trials: list[list[Trial]],
    report: Report,
    workspace: Workspace,
) -> None:
    from modelkiln.conversion.engine.runner import LoadedEngine  # Polygraphy comes with the `tensorrt` extra alone.

    engine, folder = report.engine, workspace.output
    assert engine and request.gpu
    engine.gpu, engine.compute_capability = request.gpu.name, request.gpu.compute_capability
    engine.tensorrt_version = build.trt.__version__
    (folder / TIMING_CACHE).write_bytes(built.timing_cache)
    try:
        loaded = LoadedEngine(build, built.plan)
    except RunError as error:
        raise ModelkilnError("engine_build_failed", str(error), f"{REPORT_IT} {_ONNX_IS_KEPT}") from error
    engine.shape_outputs = [spec.name for spec in engine.outputs if loaded.is_shape_tensor(spec.name)]
    warnings = []
    if trials:
        approximated = approximated_outputs(onnx_files.load(workspace.upload / engine.built_from))
        warnings = verify(
            engine, trials, request.options, approximated, loaded.runner, fed_back_shapes(report, workspace)
        )
        report.warnings += warnings
    else:
        engine.validation = Validation(verdict="not_run", reason=report.validation.reason)
    if engine.validation and engine.validation.verdict == "failed":
        hint = f"Try a higher `precision`, or allow the error with `validation.atol`. {_ONNX_IS_KEPT}"
        raise ModelkilnError(
            "validation_failed", f"The engine does not match the original. {engine.validation.reason}", hint
        )
    if engine.validation and (failure := strict_failure(engine.validation, warnings, request.options.validation)):
        raise failure
    draft = folder / "draft"
    draft.write_bytes(built.plan)
    draft.rename(folder / ENGINE)
