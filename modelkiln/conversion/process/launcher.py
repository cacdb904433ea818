"""Import the libraries once, and fork a process for each step.

The launcher runs no model and never sees a job's data, so one job cannot leave anything for another. A fork has a
single thread, which lets the sandbox cover all that it starts.
"""

import contextlib
import gc
import os
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from modelkiln.conversion.process import sandbox


def serve(parent: socket.socket, *, with_tensorflow: bool, with_huggingface: bool) -> None:
    gc.disable()  # Imports leave little garbage, and each search for it would walk all that came before.
    from modelkiln.conversion.process import job, warm_up

    # The operator's keras.json must not change what a model means, and Keras does without a folder that it cannot make.
    os.environ["KERAS_HOME"] = f"{os.devnull}/keras"
    warm_up.import_libraries(with_tensorflow=with_tensorflow, with_huggingface=with_huggingface)
    gc.freeze()  # Otherwise each collection in a fork walks, and so copies, all that was imported.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        parent.send(sandbox.available().model_dump_json().encode())
        while descriptors := socket.recv_fds(parent, 1, 3)[1]:
            channel, lifeline, log = descriptors
            if os.fork() == 0:
                os.dup2(os.open(os.devnull, os.O_RDONLY), parent.fileno())
                exit_after(_supervise, socket.socket(fileno=lifeline), channel, log, job.main)
            for descriptor in descriptors:
                os.close(descriptor)


def _supervise(lifeline: socket.socket, channel: int, log: int, work: Callable[[int, int], None]) -> None:
    """Supervise a step from outside its sandbox: kill it when the lifeline closes, and report how it ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pid = os.fork()
    if pid == 0:
        lifeline.close()
        os.setsid()
        exit_after(work, channel, log)
    os.close(channel)

    def kill_when_it_closes() -> None:
        with contextlib.suppress(OSError):
            lifeline.recv(1)
        os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_when_it_closes, daemon=True).start()
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # Not reaped, so its id cannot go to another.
    assert ended is not None
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    with contextlib.suppress(OSError):
        lifeline.send(str(ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status).encode())
    os.waitpid(pid, 0)


def exit_after(work: Callable[..., None], *arguments: object) -> NoReturn:
    """Do the work of a forked process, which must not return into its parent's code."""
    try:
        work(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
