"""Start the host of a job's uploaded code, and call it. All that it sends is data that may be hostile."""

import os
import signal
import socket
import subprocess
import sys
import zipfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.report import Findings
from modelkiln.contract.steps import Launch
from modelkiln.conversion.core.errors import ExportError, RunError, RunOutOfMemory, RunTimeout
from modelkiln.conversion.hosting.messages import Load, Reply, Request, parsed, receive, send

_ENTRY = "modelkiln.conversion.process.code_host"
_RUN_ERRORS = {kind.__name__: kind for kind in (RunError, RunTimeout, RunOutOfMemory)}
_LONGEST_ANSWER = 2**13

_Value = TypeVar("_Value")


class HostLauncher:
    """A handle on the small process that forks a job's hosts, one at a time.

    It must start before the job is confined: TensorFlow reads /proc/self, and a job's sandbox shows only the job's.
    """

    def __init__(self, launch: Launch) -> None:
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _ENTRY], stdin=subprocess.PIPE, pass_fds=[theirs.fileno()]
            )
            assert self._process.stdin
            with self._process.stdin as settings:
                settings.write(f"{theirs.fileno()}\n{launch.model_dump_json()}".encode())

    def start(self, requests: int, replies: int) -> Path:
        """Start a host on these ends of two pipes. Returns the one folder that it can write to."""
        socket.send_fds(self._channel, [b"!"], [requests, replies])
        return Path(os.fsdecode(self._channel.recv(_LONGEST_ANSWER)))

    def stop(self) -> int:
        """Kill the host, unless it has ended. Returns its exit status, or minus the signal that ended it."""
        self._channel.send(b"!")
        return int(self._channel.recv(_LONGEST_ANSWER))

    def close(self) -> None:
        self._channel.close()
        self._process.wait()


class HostProcess:
    """A process in a sandbox of its own. It has none of the job's descriptors, so it cannot answer for the job."""

    def __init__(self, launcher: HostLauncher, findings: Findings) -> None:
        self._launcher, self._findings = launcher, findings
        self._status: int | None = None
        (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
        self._requests, self._replies = Connection(requests, readable=False), Connection(replies, writable=False)
        try:
            self.folder = launcher.start(their_requests, their_replies)
        finally:
            os.close(their_requests)
            os.close(their_replies)

    def close(self) -> int:
        """End it, and return its exit status."""
        if self._status is None:
            self._status = self._launcher.stop()
            self._requests.close()
            self._replies.close()
        return self._status

    def call(self, request: Load | Request, kind: type[_Value]) -> _Value:
        """The value of a request. Raises what the host's source raised."""
        try:
            send(self._requests, request)
            reply = receive(self._replies, Reply)
            value: Any = None if reply.failure else parsed(reply.value, kind)
        except (EOFError, OSError) as error:
            raise self._ended() from error
        except (ValueError, LookupError, TypeError, zipfile.BadZipFile) as error:
            message = f"The uploaded code has interfered with its own process: {gist(error, 200)}"
            raise ModelkilnError("unsafe_model", message, "Upload only code that defines the model.") from error
        self._take(reply.findings, is_whole=isinstance(request, Load))
        if not (failure := reply.failure):
            return value  # type: ignore[no-any-return]
        if reply.raised in _RUN_ERRORS:
            raise _RUN_ERRORS[reply.raised](failure.message)
        refusal = (ExportError if reply.raised == "ExportError" else ModelkilnError)(
            failure.code, failure.message, failure.hint
        )
        refusal.failure = failure
        raise refusal

    def _take(self, theirs: Findings, *, is_whole: bool) -> None:
        """Take over what loading has found, and later any further edits. A verdict is no part of findings."""
        for name in (
            Findings.model_fields.keys() - {"format", "ran_code", "edits", "decisions", "warnings"} if is_whole else ()
        ):
            setattr(self._findings, name, getattr(theirs, name))
        self._findings.record(*theirs.edits)

    def _ended(self) -> ModelkilnError:
        status = self.close()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        message = f"The process that runs the uploaded code has ended ({cause})."
        return ModelkilnError(
            "corrupt_model", message, "See job.log for its last output. Check that the code runs by itself."
        )
