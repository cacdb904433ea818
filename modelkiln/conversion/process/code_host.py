"""The entry of the process that forks the hosts of a job's uploaded code. See `hosting.process.HostLauncher`.

It is not confined, so it takes nothing from the job but descriptors, and chooses each host's folder itself.
"""

import faulthandler
import itertools
import logging
import os
import shutil
import signal
import socket
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from modelkiln.contract.steps import Launch, Workspace
from modelkiln.conversion.process import sandbox
from modelkiln.conversion.process.launcher import exit_after


def main(job: socket.socket, launch: Launch) -> None:
    for number in itertools.count():
        if not (pipes := socket.recv_fds(job, 1, 2)[1]):
            return
        (folder := Workspace(launch.root).hosts / str(number)).mkdir(parents=True)
        if (pid := os.fork()) == 0:
            job.close()
            exit_after(_host, launch, folder, *pipes)
        for descriptor in pipes:
            os.close(descriptor)
        job.send(os.fsencode(folder))
        is_asked = job.recv(1)
        os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        shutil.rmtree(folder, ignore_errors=True)
        if is_asked:
            job.send(str(status).encode())


def _host(launch: Launch, folder: Path, requests: int, replies: int) -> None:
    os.chdir(folder)
    os.environ.update(dict.fromkeys(("HOME", "TMPDIR", "KERAS_HOME", "HF_HOME"), str(folder)))
    sandbox.confine(launch, writable=[folder])
    from modelkiln.conversion.hosting.server import serve  # Importing NumPy starts a thread, which Landlock would miss.

    faulthandler.enable()
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("modelkiln").setLevel(logging.INFO)
    sys.stdout = sys.stderr  # It is not buffered, and the host ends by being killed.
    serve(Connection(requests, writable=False), Connection(replies, readable=False), folder)


main(socket.socket(fileno=int(sys.stdin.readline())), Launch.model_validate_json(sys.stdin.read()))
