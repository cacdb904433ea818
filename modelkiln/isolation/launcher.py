"""Start the process that conversion processes are forked from."""

import os
import socket
import subprocess
import sys
import threading
from types import TracebackType
from typing import Self

from modelkiln.contract.steps import Confinement, Launch, Workspace
from modelkiln.isolation import hardware
from modelkiln.isolation.child import Child

# Anything else in the parent's environment may be a secret.
_INHERITED = ("HOME", "LD_LIBRARY_PATH", "OPENBLAS_CORETYPE", "PATH", "PYTHONPATH", "PYTHONUSERBASE", "TMPDIR")
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # The exporter walks sets of names, and the same request must give the same bytes.
    "PYTHONUTF8": "1",
    "PYTHONFAULTHANDLER": "1",
    "CUDA_VISIBLE_DEVICES": "-1",
    "ORT_DISABLE_TELEMETRY": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # PyTorch then asks for huge pages for large tensors, as NumPy does.
    "TF_CPP_MIN_LOG_LEVEL": "2",
    # oneDNN keeps a reordered copy of the weights, which pays off only over many more runs than a check makes.
    "TF_ENABLE_ONEDNN_OPTS": "0",
}


class Launcher:
    """A handle on the fork server, which imports the libraries once and forks each conversion process.

    The server starts on first use, and again if it has died. It exits with this process.
    """

    def __init__(self, *, with_tensorflow: bool = False, with_huggingface: bool = False) -> None:
        # Without -P, a file in the working folder could shadow a library.
        flags = ["--tensorflow"] * with_tensorflow + ["--huggingface"] * with_huggingface
        self._command = [sys.executable, "-P", "-m", "modelkiln.conversion", *flags]
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket, Confinement] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            if self._running:
                process, channel, _ = self._running
                channel.close()
                process.kill()
                process.wait()
            self._running = None

    def confinement(self) -> Confinement:
        """The sandbox features that the server has found. It waits until the libraries are imported."""
        return self._ready()[1]

    def start(self, launch: Launch) -> Child:
        """Start a confined process that waits for its request. Its workspace is made here, and may be filled later."""
        workspace = Workspace(launch.root)
        workspace.create()
        if launch.gpu:
            hardware.create_device_files()
        launcher, _ = self._ready()
        (channel, their_channel), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        with their_channel, their_lifeline, workspace.log.open("ab") as log:
            socket.send_fds(launcher, [b"!"], [their_channel.fileno(), their_lifeline.fileno(), log.fileno()])
        child = Child(workspace, channel, lifeline)
        child.send(launch)
        return child

    def _ready(self) -> tuple[socket.socket, Confinement]:
        with self._lock:
            if self._running is None or self._running[0].poll() is not None:
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                environment = {name: os.environ[name] for name in _INHERITED if name in os.environ} | _ENVIRONMENT
                with theirs:
                    process = subprocess.Popen(
                        self._command, stdin=theirs.fileno(), env=environment, start_new_session=True
                    )
                greeting = ours.recv(4096)
                if not greeting:
                    raise OSError(f"the conversion libraries cannot be imported (exit status {process.wait()})")
                self._running = process, ours, Confinement.model_validate_json(greeting)
            return self._running[1:]
