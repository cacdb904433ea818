"""Describe a model for the backend that serves it. Each backend holds the configuration to rules of its own."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from modelkiln.contract.options import Options, Profile
from modelkiln.contract.report import Report, TensorSpec, TritonModel
from modelkiln.contract.steps import ENGINE, MODEL, TRITON
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.serving import repository
from modelkiln.conversion.serving.batching import leads_with_the_batch, wants_dynamic_batching
from modelkiln.conversion.serving.implicit_state import served_state

_ONNX_BATCH_LIMIT = 64

ReportedShapes = dict[str, list[int | None]]


def write_for_onnx(
    folder: Path, shapes: ReportedShapes | None, options: Options, report: Report, *, keeps_state: bool = False
) -> None:
    """Write triton.zip for ONNX Runtime's backend. `shapes` are that runtime's for model.onnx, if it loads it."""
    if shapes is None:
        report.warnings.append("There is no triton.zip for the ONNX model, since ONNX Runtime cannot run it.")
        return
    name, shapes = _reduced_if_it_runs(folder, report) or (MODEL, shapes)
    # The backend compares outputs exactly with what ONNX Runtime reports, which may be more or less than is declared.
    inputs, outputs = (
        [spec.model_copy(update={"shape": shapes[spec.name]}) for spec in specs]
        for specs in (report.inputs, report.outputs)
    )
    if fault := next(filter(None, map(_why_not_served, (*inputs, *outputs))), None):
        report.warnings.append(f"There is no triton.zip: {fault}.")
        return
    state = served_state(folder, inputs, report) if keeps_state else []
    obstacle = _fixed_first_axis([*inputs, *outputs]) or _scalar_rows(state)
    is_dynamic = wants_dynamic_batching(report, options.triton, obstacle)
    has_a_batch = leads_with_the_batch(report) and not obstacle and report.independent_rows is not False
    has_a_batch &= is_dynamic or not state  # The sequence batcher joins requests wherever there is a batch.
    *weights, graph = onnx_files.files_of(folder / name)
    # With external weights, Triton wants a folder in the model's place.
    files = {f"{MODEL}/{MODEL}" if weights else MODEL: graph} | {f"{MODEL}/{file.name}": file for file in weights}
    limit = _ONNX_BATCH_LIMIT if has_a_batch else 0
    _write(
        folder,
        name,
        repository.ServedModel("onnxruntime_onnx", files, inputs, outputs, limit, is_dynamic, state=state),
        options,
        report,
    )


def write_for_engine(folder: Path, options: Options, report: Report, converted: Path | None = None) -> None:
    """Write triton.zip for TensorRT's backend, in place of the ONNX model's. `converted` has that model's files."""
    engine = report.engine
    assert engine and options.engine
    specs, shape_tensors = [*engine.inputs, *engine.outputs], [*engine.shape_inputs, *engine.shape_outputs]
    scalars = (f"its TensorRT backend takes no scalar such as {spec.name}" for spec in specs if not spec.shape)
    if fault := next(filter(None, (*scalars, *map(_why_not_served, specs))), None):
        instead = " triton.zip has the ONNX model." if report.triton else ""
        report.warnings.append(f"Triton cannot serve this engine: {fault}.{instead}")
        return
    limit = _batch_limit(engine.profiles) if leads_with_the_batch(report) else 0
    keeps_state = report.triton and report.triton.implicit_state
    state = served_state(converted or folder, engine.inputs, report) if keeps_state else []
    obstacle = _fixed_first_axis(specs) or _scalar_rows(state)
    if shape_tensors:
        obstacle = f"Triton would put the batch size in front of the shape tensor {shape_tensors[0]}"
    elif not limit:
        obstacle = "the profiles do not cover every batch size from 1 up to a common limit"
    # This backend turns dynamic batching on by itself wherever there is a batch.
    is_dynamic = wants_dynamic_batching(report, options.triton, obstacle)
    lines = []
    if len(engine.profiles) > 1:
        numbers = ", ".join(f'"{number}"' for number in range(len(engine.profiles)))
        lines.append(f"instance_group {{ profile: [{numbers}] }}")
    if options.engine.version_compatible:
        lines.append("# Start Triton with --backend-config=tensorrt,version-compatible=true")
    served = repository.ServedModel(
        platform="tensorrt_plan",
        files={ENGINE: folder / ENGINE},
        inputs=engine.inputs,
        outputs=engine.outputs,
        max_batch_size=limit if is_dynamic else 0,
        dynamic_batching=is_dynamic,
        shape_tensors=shape_tensors,
        further_lines=lines,
        state=state,
    )
    _write(folder, ENGINE, served, options, report)


def _write(folder: Path, artifact: str, model: repository.ServedModel, options: Options, report: Report) -> None:
    labels = options.triton.labels or report.class_labels
    repository.write(folder / TRITON, model, options.triton.model_copy(update={"labels": labels}))
    report.triton = TritonModel(
        name=options.triton.name,
        version=options.triton.version,
        artifact=artifact,
        max_batch_size=model.max_batch_size,
        dynamic_batching=model.dynamic_batching,
        implicit_state=bool(model.state),
    )


def _reduced_if_it_runs(folder: Path, report: Report) -> tuple[str, ReportedShapes] | None:
    reduction = report.reduction
    # For TensorRT, fp32 is a copy of a float64 model, which only an engine needs.
    if reduction is None or (reduction.precision, reduction.target) == ("fp32", "tensorrt"):
        return None
    reason = "it has few bfloat16 kernels"
    if reduction.precision != "bf16":
        try:
            return reduction.artifact, OnnxRunner(folder / reduction.artifact, seconds=0).shapes()
        except RunOutOfMemory:
            raise
        except RunError as error:
            reason = str(error)
    report.decisions.append(f"Triton's ONNX Runtime backend gets {MODEL} and not {reduction.artifact}: {reason}.")
    return None


def _why_not_served(spec: TensorSpec) -> str | None:
    if spec.dtype not in repository.DATA_TYPES:
        return f"Triton has no {spec.dtype} tensors, and {spec.name} has that type"
    return (
        f"Triton does not support a dimension of size 0, and {spec.name} is {spec.shape}"
        if 0 in (spec.shape or ())
        else None
    )


def _fixed_first_axis(specs: Sequence[TensorSpec]) -> str | None:
    fixed = (spec.name for spec in specs if not spec.shape or isinstance(spec.shape[0], int))
    return next((f"the first axis of {name} is fixed" for name in fixed), None)


def _scalar_rows(state: Sequence[repository.ServedState]) -> str | None:
    names = (piece.input.name for piece in state if piece.initial.ndim == 1)
    return next((f"Triton cannot keep {name}, which is one number for each row" for name in names), None)


def _batch_limit(profiles: Sequence[Profile]) -> int:
    """The batch size up to which the engine takes every batch, whatever the other sizes are; or else 0.

    Triton joins requests of one shape into a batch of any size up to its limit, and then looks for a profile.
    """
    batches: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for profile in profiles:
        spans = profile.values()
        others = repr([(span.min[1:], span.max[1:]) for span in spans])
        batches[others].append((max(span.min[0] for span in spans), min(span.max[0] for span in spans)))
    limits = set()
    for ranges in batches.values():
        covered = 0
        for low, high in sorted(ranges):
            if low > covered + 1:
                return 0
            covered = max(covered, high)
        limits.add(covered)
    return limits.pop() if len(limits) == 1 else 0
