"""Start, watch and kill the conversion process."""

import contextlib
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from pydantic import ValidationError

from modelkiln.contract.errors import REPORT_IT, Failure, out_of_memory
from modelkiln.contract.steps import EVENT, LOG, REPORT, Outcome, Stage, StageStarted, StepRequest, Workspace

_TICK_SECONDS = 0.1
_OUT_OF_MEMORY = re.compile(rb"std::bad_alloc|MemoryError|Memory allocation (still )?failed")
# Anything else in the parent's environment may be a secret.
_INHERITED = ("HOME", "LD_LIBRARY_PATH", "OPENBLAS_CORETYPE", "PATH", "PYTHONPATH", "PYTHONUSERBASE")


def run_step(
    request: StepRequest, workspace: Workspace, *, seconds: float, watch: Callable[[Stage | None], None]
) -> Outcome:
    """Run a step on a filled workspace, and leave its artifacts in `workspace.output`.

    `watch` is called with the current stage whenever it changes, and several times a second in between.
    An exception from it kills the process and reaches the caller.
    """
    with _started(request, workspace) as child:
        outcome = _follow(child, workspace.output / LOG, seconds, watch)
    if outcome.report:
        (workspace.output / REPORT).write_text(outcome.report.model_dump_json(indent=2), encoding="utf-8")
    return outcome


@contextlib.contextmanager
def _started(request: StepRequest, workspace: Workspace) -> Iterator[subprocess.Popen[bytes]]:
    with (workspace.output / LOG).open("wb") as log:
        child = subprocess.Popen(
            # Without -P, an uploaded .py file in the working folder could shadow a library.
            [sys.executable, "-P", "-m", "modelkiln.conversion"],
            cwd=workspace.root,
            env=_environment(workspace),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    assert child.stdin
    try:
        with contextlib.suppress(BrokenPipeError):  # A child that is dead already is reported by its exit status.
            child.stdin.write(request.model_dump_json(exclude_unset=True).encode() + b"\n")
            child.stdin.flush()
        yield child
    finally:
        child.kill()
        child.wait()
        with contextlib.suppress(BrokenPipeError):
            child.stdin.close()


def _environment(workspace: Workspace) -> dict[str, str]:
    scratch = str(workspace.scratch.resolve())
    return {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
        "PYTHONHASHSEED": "0",  # The exporter walks sets of names, and the same request must give the same bytes.
        "PYTHONUTF8": "1",
        "PYTHONFAULTHANDLER": "1",
        "TMPDIR": scratch,
        "KERAS_HOME": scratch,  # The operator's keras.json must not change what a model means.
        "CUDA_VISIBLE_DEVICES": "-1",
        "TF_CPP_MIN_LOG_LEVEL": "2",
    }


def _follow(
    child: subprocess.Popen[bytes], log: Path, seconds: float, watch: Callable[[Stage | None], None]
) -> Outcome:
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_lines, args=(child.stdout, lines), daemon=True).start()
    deadline = time.monotonic() + seconds
    stage: Stage | None = None
    while time.monotonic() < deadline:
        watch(stage)
        try:
            event = EVENT.validate_json(lines.get(timeout=_TICK_SECONDS))
        except queue.Empty:
            continue
        except ValidationError:  # The pipe ended, perhaps in the middle of a line.
            return Outcome(error=_death(child, log, stage))
        if not isinstance(event, StageStarted):
            return event
        stage = event.stage
    message = f"The job was stopped after {seconds:g} seconds, in the {stage or 'first'} stage."
    hint = "Ask for smaller input shapes or fewer outputs, or have MODELKILN_JOB_SECONDS raised."
    return Outcome(error=Failure(code="limit_exceeded", message=message, hint=hint))


def _read_lines(pipe: IO[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    with pipe:
        for line in pipe:
            lines.put(line)
    lines.put(b"")


def _end_of(log: Path) -> bytes:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - 2**16, 0))
        return file.read()


def _death(child: subprocess.Popen[bytes], log: Path, stage: Stage | None) -> Failure:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(timeout=5)
    status = child.returncode or 0
    where = f"in the {stage or 'first'} stage"
    if status == -signal.SIGKILL or _OUT_OF_MEMORY.search(_end_of(log)):
        return out_of_memory(f"The conversion process was stopped {where}, most likely for lack of memory.")
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return Failure(code="internal_error", message=f"The conversion process crashed {where} ({cause}).", hint=REPORT_IT)
