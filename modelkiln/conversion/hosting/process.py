"""Start the host of a job's uploaded code, and call it. All that it sends is data that may be hostile."""

import os
import signal
import subprocess
import sys
import tempfile
import zipfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import modelkiln
from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.report import Findings
from modelkiln.conversion.core.errors import ExportError, RunError, RunOutOfMemory, RunTimeout
from modelkiln.conversion.hosting.messages import Load, Reply, Request, parsed, receive, send

_ENTRY = "modelkiln.conversion.process.code_host"
_RUN_ERRORS = {kind.__name__: kind for kind in (RunError, RunTimeout, RunOutOfMemory)}

_Value = TypeVar("_Value")


class HostProcess:
    """A new Python that can write only to `folder`. It has none of the job's descriptors, so it cannot answer for it."""

    def __init__(self, scratch: Path, findings: Findings) -> None:
        self.folder, self._findings = Path(tempfile.mkdtemp(prefix="host-", dir=scratch)), findings
        # The sandbox hides the folder that holds our package, where that is a checkout.
        (library := Path(tempfile.mkdtemp(dir=scratch), "modelkiln")).symlink_to(Path(modelkiln.__file__).parent)
        paths = os.pathsep.join(filter(None, [str(library.parent), os.environ.get("PYTHONPATH")]))
        places = dict.fromkeys(("HOME", "TMPDIR", "KERAS_HOME", "HF_HOME", "HF_MODULES_CACHE"), str(self.folder))
        (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
        self._requests, self._replies = Connection(requests, readable=False), Connection(replies, writable=False)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _ENTRY, str(their_requests), str(their_replies)],
                cwd=self.folder,
                env=os.environ | places | {"PYTHONPATH": paths},
                stdin=subprocess.DEVNULL,
                pass_fds=(their_requests, their_replies),
            )
        finally:
            os.close(their_requests)
            os.close(their_replies)

    def close(self) -> None:
        self._requests.close()
        self._replies.close()
        self._process.kill()
        self._process.wait()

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
        try:
            status = self._process.wait(timeout=5)
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        except subprocess.TimeoutExpired:
            cause = "it closed its pipes"
        message = f"The process that runs the uploaded code has ended ({cause})."
        return ModelkilnError(
            "corrupt_model", message, "job.log has its last words. Check that the code runs by itself."
        )
