"""Watch and kill one conversion process. All that it sends or leaves behind is data that may be hostile."""

import contextlib
import re
import select
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from modelkiln.contract.errors import REPORT_IT, Failure, out_of_memory
from modelkiln.contract.steps import EVENT, Outcome, StageStarted, StepRequest, Workspace
from modelkiln.isolation.aborts import ABORTS, abort_failure

_TICK_SECONDS = 0.1
_LONGEST_EVENT = 2**25
_LONGEST_LOG = 2**22
_OUT_OF_MEMORY = re.compile(r"std::bad_alloc|MemoryError|Memory allocation (still )?failed")

# Called with each event, and with None several times a second in between.
Watch = Callable[[StageStarted | None], None]


class Crash(Exception):
    """Raised when a conversion process has died.

    That may be the model's doing or the machine's, so another try may succeed.
    """

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Child:
    """The parent's handle on one conversion process, through which it runs a step and kills the process."""

    def __init__(self, workspace: Workspace, channel: socket.socket, lifeline: socket.socket) -> None:
        self.workspace, self._channel, self._lifeline = workspace, channel, lifeline
        self._received = bytearray()
        self._status: int | None = None
        self._stage = "first"

    def has_rehearsed(self) -> bool:
        """Whether the process has finished its warm-up conversion and still lives. Ask once, before the request."""
        waiting = select.poll()
        for end in (self._channel, self._lifeline):
            waiting.register(end, select.POLLIN)
        if waiting.poll(0) != [(self._channel.fileno(), select.POLLIN)]:
            return False
        return isinstance(self._next_event(), Outcome)

    def send(self, message: BaseModel) -> None:
        with contextlib.suppress(ConnectionError):  # A child that is dead already is reported by its exit status.
            self._channel.sendall(message.model_dump_json(exclude_unset=True).encode() + b"\n")

    def run(self, request: StepRequest, *, seconds: float, watch: Watch) -> Outcome:
        """Run a step on the filled workspace. Raises `Crash`, or whatever `watch` raises; the process is gone then."""
        try:
            self.send(request)
            outcome = self._read_until_outcome(request, seconds, watch)
        finally:
            self.stop()
            _shorten(self.workspace.log)
        if outcome.report:
            self.workspace.report.write_text(outcome.report.model_dump_json(indent=2), encoding="utf-8")
        return outcome

    def stop(self) -> int:
        """Kill the process and all that it started. Returns its exit status, or minus the signal that ended it."""
        if self._status is None:
            self._status = -signal.SIGKILL
            with self._lifeline, self._channel, contextlib.suppress(OSError, ValueError):
                with contextlib.suppress(OSError):
                    self._lifeline.shutdown(socket.SHUT_WR)
                self._status = int(self._lifeline.recv(16))
        return self._status

    def _read_until_outcome(self, request: StepRequest, seconds: float, watch: Watch) -> Outcome:
        deadline, event, provisional = time.monotonic() + seconds, None, None
        while time.monotonic() < deadline:
            watch(event)
            try:
                received = self._next_event()
            except (EOFError, ValidationError):
                return provisional or self._outcome_after_exit(request)
            if not isinstance(received, Outcome):
                event, self._stage = received, received.stage if received else self._stage
            elif received.is_provisional:
                event, provisional = None, received
            else:
                return received
        if provisional:
            return provisional
        setting = "BUILD_SECONDS" if request.step == "engine" else "JOB_SECONDS"
        message = f"The job was stopped after {seconds:g} seconds, in the {self._stage} stage."
        hint = f"Ask for smaller input shapes or fewer outputs, or raise MODELKILN_{setting} where jobs run."
        return Outcome(error=Failure(code="limit_exceeded", message=message, hint=hint))

    def _next_event(self) -> StageStarted | Outcome | None:
        while b"\n" not in self._received:
            self._channel.settimeout(_TICK_SECONDS)
            try:
                data = self._channel.recv(2**20)
            except TimeoutError:
                return None
            except ConnectionError:
                data = b""
            self._received += data
            if not data or len(self._received) > _LONGEST_EVENT:
                raise EOFError
            if b"\n" not in data:
                return None
        line, _, self._received = self._received.partition(b"\n")
        return EVENT.validate_json(line)

    def _outcome_after_exit(self, request: StepRequest) -> Outcome:
        self._lifeline.settimeout(1)
        with contextlib.suppress(OSError):
            self._lifeline.recv(1, socket.MSG_PEEK)  # Its own status is on the way, and says more than our kill.
        self._lifeline.settimeout(None)
        status, where = self.stop(), f"in the {self._stage} stage"
        with self.workspace.log.open("rb") as log:
            log.seek(max(self.workspace.log.stat().st_size - 2**16, 0))
            last_lines = log.read().decode(errors="replace")
        if _OUT_OF_MEMORY.search(last_lines):
            return Outcome(error=out_of_memory(f"The conversion process ran out of memory {where}."))
        if status == -signal.SIGKILL:
            raise Crash(out_of_memory(f"The conversion process was killed {where}, most likely for lack of memory."))
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        if request.step == "engine":
            hint = "Check `report.readiness`, and try cutting the model with `inputs` or `outputs`. model.onnx is kept."
            raise Crash(
                Failure(code="engine_build_failed", message=f"The builder crashed {where} ({cause}).", hint=hint)
            )
        if -status in ABORTS:
            raise Crash(abort_failure(self._stage, str(cause), last_lines, self.workspace.samples.exists()))
        raise Crash(
            Failure(code="internal_error", message=f"The conversion process crashed {where} ({cause}).", hint=REPORT_IT)
        )


def _shorten(log: Path) -> None:
    """Keep the beginning and the end of a log that libraries or uploaded code have flooded."""
    if (size := log.stat().st_size) > _LONGEST_LOG:
        with log.open("r+b") as file:
            file.seek(size - _LONGEST_LOG // 4)
            end = file.read()
            file.seek(_LONGEST_LOG // 2)
            file.write(f"\n[{size - 3 * _LONGEST_LOG // 4:,} bytes are left out.]\n".encode() + end)
            file.truncate()
