"""Start the API and the worker as processes. Importing them could pick up a user's own `app` or `worker`."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

from pydantic import ValidationError

import modelkiln
from modelkiln.isolation import hardware
from modelkiln.service.settings import Settings

_INSTALL_ROOT = Path(modelkiln.__file__).parent.parent
_PR_SET_PDEATHSIG = 1
_OPEN_REQUEST_SECONDS = 5  # A long poll would otherwise hold up a shutdown.

Process = tuple[list[str], dict[str, str]]  # A command and its environment.


def api_command(host: str, port: int) -> list[str]:
    if not checked_settings().may_listen_on(host):
        sys.exit(f"Anyone could use the service on {host}. Set MODELKILN_API_KEYS, or MODELKILN_ALLOW_ANONYMOUS=true.")
    return [
        *_module("uvicorn"),
        "app.main:app",
        f"--app-dir={_INSTALL_ROOT}",
        f"--host={host}",
        f"--port={port}",
        f"--timeout-graceful-shutdown={_OPEN_REQUEST_SECONDS}",
    ]


def worker_command() -> list[str]:
    return _module("worker")


def workers(environment: dict[str, str]) -> list[Process]:
    """The worker processes that `modelkiln serve` starts.

    With a GPU, engines get a worker of their own, so that a long build does not hold up conversions.
    """
    gpus = [] if checked_settings().queues else hardware.usable_gpus()
    if not gpus:
        return [(worker_command(), environment)]
    on_the_cpu = {"MODELKILN_QUEUES": "cpu,check" if hardware.has_tensorrt_rtx() else "cpu"}
    on_the_gpus = {"MODELKILN_QUEUES": "gpu", "MODELKILN_CONCURRENCY": str(len(gpus))}
    return [(worker_command(), environment | settings) for settings in (on_the_cpu, on_the_gpus)]


def _module(name: str) -> list[str]:
    return [sys.executable, "-P", "-m", name]


def checked_settings() -> Settings:
    """The settings, or an exit that names the bad ones."""
    try:
        return Settings()
    except ValidationError as error:
        sys.exit("\n".join(f"MODELKILN_{str(entry['loc'][0]).upper()}: {entry['msg']}" for entry in error.errors()))


def environment(data: Path | None, concurrency: int | None) -> dict[str, str]:
    """This process's environment, with the flags as settings."""
    settings = checked_settings()
    # Ours come first, where the user's own path may hold an `app` or a `worker`.
    path = (
        {"PYTHONPATH": f"{_INSTALL_ROOT}{os.pathsep}{os.environ['PYTHONPATH']}"} if "PYTHONPATH" in os.environ else {}
    )
    return (
        os.environ
        | path
        | {
            "MODELKILN_DATA_DIR": str((data or settings.data_dir).resolve()),
            "MODELKILN_CONCURRENCY": str(concurrency or settings.concurrency),
        }
    )


def exec_process(command: list[str], environment: dict[str, str]) -> NoReturn:
    os.execve(command[0], command, environment)


def _set_parent_death_signal() -> None:
    """Have the kernel send this process SIGTERM when its parent dies.

    If the supervisor is killed, its processes must not keep the port and the queue.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def supervise(processes: list[Process]) -> int:
    """Run the commands until one ends or we are told to stop, then stop them all. Returns an exit status."""
    received: list[int] = []
    for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, lambda number, _frame: received.append(number))
    children = [
        subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, preexec_fn=_set_parent_death_signal)
        for command, environment in processes
    ]
    while not received and all(child.poll() is None for child in children):
        time.sleep(0.1)
    for child in children:
        child.terminate()
    for child in children:
        child.wait()
    return 0 if received else 1
