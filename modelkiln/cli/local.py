"""Run a step on this machine, in the same kind of child process that a worker uses."""

import contextlib
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from modelkiln.cli.processes import checked_settings
from modelkiln.contract.errors import Failure, ModelkilnError
from modelkiln.contract.options import Options
from modelkiln.contract.steps import LOG, MODEL, Outcome, Stage, Step, StepRequest, Workspace
from modelkiln.isolation.child import run_step

_UNVERIFIED_MODEL = "model.unverified.onnx"


def convert(paths: list[Path], output: Path, options: str, samples: Path | None) -> int:
    if any((output / MODEL).resolve() == path.resolve() for path in paths):
        sys.exit(f"The result would overwrite {output / MODEL}. Choose another folder with -o.")
    with _finished_step("convert", paths, options, samples) as (outcome, workspace):
        output.mkdir(parents=True, exist_ok=True)
        for path in workspace.artifacts():
            # A script that ignores the exit status must not find a bad model under the usual name.
            shutil.move(path, output / (_UNVERIFIED_MODEL if outcome.error and path.name == MODEL else path.name))
    if outcome.report:
        for line in (*outcome.report.decisions, *(f"Warning: {warning}" for warning in outcome.report.warnings)):
            print(line, file=sys.stderr)
    if outcome.error:
        print(f"{_explained(outcome.error)}\nThe log is {output / LOG}.", file=sys.stderr)
        return 1
    assert outcome.report
    print(f"{output / MODEL}: validation {outcome.report.validation.verdict}")
    return 0


def inspect(paths: list[Path], options: str) -> int:
    with _finished_step("inspect", paths, options, None) as (outcome, _):
        if outcome.error:
            print(_explained(outcome.error), file=sys.stderr)
            return 1
    assert outcome.inspection
    print(outcome.inspection.model_dump_json(indent=2))
    return 0


@contextlib.contextmanager
def _finished_step(
    step: Step, paths: list[Path], options: str, samples: Path | None
) -> Iterator[tuple[Outcome, Workspace]]:
    settings = checked_settings()
    request = StepRequest(step=step, options=_read_options(options), limits=settings.step_limits())
    shown: set[Stage | None] = {None}

    def show(stage: Stage | None) -> None:
        if stage not in shown:
            shown.add(stage)
            print(f"{stage}…", file=sys.stderr)

    with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
        workspace = Workspace(Path(folder))
        workspace.create()
        _link_files(paths, workspace.upload)
        if samples:
            workspace.samples.symlink_to(samples.resolve())
        yield run_step(request, workspace, seconds=settings.job_seconds, watch=show), workspace


def _read_options(text: str) -> Options:
    try:
        return Options.parse(Path(text[1:]).read_bytes() if text.startswith("@") else text)
    except OSError as error:
        sys.exit(f"The options cannot be read: {error}")
    except ModelkilnError as error:
        sys.exit(_explained(error.failure))


def _link_files(paths: list[Path], upload: Path) -> None:
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            link = upload / path.resolve().name / file.relative_to(path) if path.is_dir() else upload / path.name
            if link.exists():
                sys.exit(f"Two of the files are called {link.relative_to(upload)}. Name the folder that holds them.")
            if file.is_file():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file.resolve())


def _explained(failure: Failure) -> str:
    suggestions = [Options.model_validate(entry) for entry in failure.details.get("suggested_options", [])]
    lines = [f"  --options {shlex.quote(entry.model_dump_json(exclude_unset=True))}" for entry in suggestions]
    return "\n".join([f"{failure.code}: {failure.message}", failure.hint, *lines])
