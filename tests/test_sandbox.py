"""What a confined process can do. Everything that it tries is aimed at files, sockets and processes made here."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from modelkiln.contract.options import Options
from modelkiln.contract.steps import Launch, StepLimits, StepRequest, Workspace
from modelkiln.conversion.process import sandbox
from modelkiln.isolation.launcher import Launcher
from tests import onnx_models
from tests.service.harness import descendants, eventually

pytestmark = pytest.mark.skipif(
    not (sandbox.available().seccomp and (sandbox.available().landlock_abi or 0) >= 6), reason="the kernel lacks it"
)

ATTEMPTS = """
import json, os, resource, socket, subprocess, sys, threading
from pathlib import Path
from modelkiln.contract.steps import Launch, StepLimits
from modelkiln.conversion.process import sandbox

root, other, port, bystander = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
sandbox.confine(Launch(root=root, limits=StepLimits(max_file_bytes=1000)))
attempts = {
    "read the upload": lambda: (root / "upload/model").read_bytes(),
    "write a result": lambda: (root / "scratch/a").write_text("x") and (root / "scratch/a").rename(root / "output/a"),
    "import a library": lambda: __import__("h5py"),
    "change the upload": lambda: (root / "upload/model").write_text("x"),
    "replace the log": lambda: (root / "job.log").symlink_to(other),
    "write a large file": lambda: (root / "scratch/large").write_bytes(bytes(2000)),
    "raise a limit": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1)),
    "read another job": other.read_bytes,
    "read it from a program": lambda: subprocess.run(["/bin/cat", other], check=True, capture_output=True),
    "list the data folder": lambda: os.listdir(other.parent),
    "link to another job": lambda: os.link(other, root / "output/stolen"),
    "empty another job": lambda: os.truncate(other, 0),
    "read a process's environment": Path(f"/proc/{bystander}/environ").read_bytes,
    "signal a process": lambda: os.kill(bystander, 0),
    "connect": lambda: socket.create_connection(("127.0.0.1", port)),
    "open a datagram socket": lambda: socket.socket(type=socket.SOCK_DGRAM),
    "open a local socket": lambda: socket.socket(socket.AF_UNIX),
    "leave the process group": os.setsid,
}
worked = []

def attempt_all():
    os.chmod(other, 0o777)
    for name, attempt in attempts.items():
        try:
            attempt()
            worked.append(name)
        except (OSError, ValueError, subprocess.CalledProcessError):
            pass

thread = threading.Thread(target=attempt_all)
thread.start()
thread.join()
print(json.dumps(worked))
"""


def test_it_reaches_only_its_own_folder_and_the_libraries(tmp_path):
    workspace, other = Workspace(tmp_path / "job"), tmp_path / "another job's file"
    workspace.create()
    (workspace.upload / "model").write_text("mine")
    other.write_text("theirs")
    mode = other.stat().st_mode
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander,
    ):
        arguments = map(str, (workspace.root, other, server.getsockname()[1], bystander.pid))
        result = subprocess.run(
            [sys.executable, "-c", ATTEMPTS, *arguments], capture_output=True, text=True, cwd=tmp_path
        )

    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == ["read the upload", "write a result", "import a library"]
    assert (other.read_text(), other.stat().st_mode) == ("theirs", mode)


def test_every_thread_of_a_conversion_is_confined_and_it_has_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "do-not-pass-on")
    seen = []

    def look(event):
        if event and event.stage == "validate":
            pid = eventually(
                lambda: [
                    pid
                    for pid in descendants(os.getpid())
                    if Path(f"/proc/{pid}/cwd").resolve() == tmp_path / "scratch"
                ]
            )[0]
            threads = eventually(lambda: len(found := list(Path(f"/proc/{pid}/task").glob("*/status"))) > 1 and found)
            seen.extend("NoNewPrivs:\t1" in status.read_text() for status in threads)
            assert b"do-not-pass-on" not in Path(f"/proc/{pid}/environ").read_bytes()

    with Launcher() as launcher:
        child = launcher.start(Launch(root=tmp_path, limits=StepLimits()))
        (child.workspace.upload / "m.onnx").write_bytes(onnx_models.endless())
        child.run(
            StepRequest(step="convert", options=Options(), limits=StepLimits(trial_seconds=0.5)), seconds=60, watch=look
        )

    assert len(seen) > 1 and all(seen)


def test_a_link_in_the_output_is_not_an_artifact(tmp_path):
    workspace = Workspace(tmp_path)
    workspace.create()
    (tmp_path / "secret").write_text("x")
    (workspace.output / "model.onnx").symlink_to(tmp_path / "secret")
    (workspace.output / "frozen.pb").mkdir()
    assert workspace.artifacts() == []
