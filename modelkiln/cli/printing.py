"""What the commands print about a result or a failure."""

import json
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from rich import filesize

from modelkiln.contract.errors import Failure, ModelkilnError, listed
from modelkiln.contract.report import ModelFigures, Report, TensorSpec, Validation
from modelkiln.contract.steps import ENGINE, MODEL
from modelkiln.public.errors import ServiceUnreachable

BAD_MODEL, NO_SERVICE = 1, 3
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def print_outcome(report: Report | None, *, as_json: bool, **outcome: Any) -> None:
    if as_json:
        print(json.dumps(as_an_object(report, **outcome), indent=2))
    elif report:
        print_to_stderr(*report.decisions, *(f"Warning: {warning}" for warning in report.warnings))


def print_result(report: Report) -> None:
    """Print the result's inputs and outputs, and each model file's error, size and latency."""
    reduction = report.reduction
    full, reduced = report.optimisation.after if report.optimisation else None, None
    if reduction and reduction.figures:  # These two were timed in turns, so they compare best.
        full, reduced = reduction.figures.before, reduction.figures.after
    print_to_stderr(
        f"Inputs: {listed(map(_tensor, report.inputs))}",
        f"Outputs: {listed(map(_tensor, report.outputs))}",
        _file_figures(MODEL, report.validation, full),
    )
    if reduction:
        print_to_stderr(_file_figures(reduction.artifact, reduction.validation, reduced))
    if (engine := report.engine) and engine.validation and engine.gpu:
        cost = f"{figure(engine.latency_ms)} ms on the {engine.gpu}"
        print_to_stderr(f"{_file_figures(ENGINE, engine.validation, None)}, {cost}")
    elif engine and engine.built:
        print_to_stderr(f"The trial build of {engine.built_from} with {engine.builder} succeeded.")


def _tensor(spec: TensorSpec) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in spec.shape or ())
    return f"{spec.name} {spec.dtype}[{sizes}]"


def _file_figures(name: str, validation: Validation, figures: ModelFigures | None) -> str:
    error = f"largest error {figure(largest_error(validation))}" if validation.outputs else "not checked"
    cost = [filesize.decimal(figures.bytes), f"{figure(figures.latency_ms)} ms on the CPU"] if figures else []
    return f"{name}: {', '.join([error, *cost])}"


def largest_error(validation: Validation) -> float | None:
    return max((each.max_abs_error for each in validation.outputs if each.max_abs_error is not None), default=None)


def as_an_object(report: Report | None, **outcome: Any) -> dict[str, Any]:
    return {"error": None, **outcome, "report": report and report.model_dump(mode="json")}


def fail(error: ModelkilnError, *more: str) -> int:
    """Print an error with its hint, and return the exit status for it."""
    print_to_stderr(*_failure_lines(error.failure), *filter(None, more))
    return NO_SERVICE if isinstance(error, ServiceUnreachable) or error.failure.code == "unauthorized" else BAD_MODEL


def exit_on_file_error(error: OSError) -> NoReturn:
    sys.exit(f"A file cannot be read or written: {error}")


def _failure_lines(failure: Failure) -> list[str]:
    suggestions = (json.dumps(entry) for entry in failure.details.get("suggested_options", []))
    return [
        f"{failure.code}: {failure.message}",
        failure.hint,
        *(f"  --options {shlex.quote(entry)}" for entry in suggestions),
    ]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print plain columns. No line is wrapped or cut, since a log in CI has no width."""
    lines = [[masked(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def print_to_stderr(*lines: str) -> None:
    for line in lines:
        print(masked(line), file=sys.stderr)


def masked(text: str) -> str:
    """Text without its control characters. Names from a model must not steer the terminal."""
    return _CONTROL_CHARACTERS.sub("?", text)
