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

LEAST_LANDLOCK_ABI = 6  # The first that restricts signals.


@pytest.fixture
def full_sandbox(cannot_run):
    offered = sandbox.available()
    if not offered.seccomp or (offered.landlock_abi or 0) < LEAST_LANDLOCK_ABI:
        cannot_run(f"the sandbox needs seccomp and Landlock ABI {LEAST_LANDLOCK_ABI}, and this machine has {offered}")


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


@pytest.mark.usefixtures("full_sandbox")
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


AS_THE_DRIVER = """
import errno, fcntl, json, os, socket, sys, threading
from pathlib import Path
from modelkiln.contract.gpus import Gpu
from modelkiln.contract.steps import Launch, StepLimits
from modelkiln.conversion.process import sandbox

gpu = Gpu(uuid="GPU-0", name="L4", compute_capability="8.9") if sys.argv[2] == "with" else None
sandbox.confine(Launch(root=Path(sys.argv[1]), limits=StepLimits(), gpu=gpu))

def name_a_thread():
    done = threading.Event()
    thread = threading.Thread(target=done.wait, daemon=True)
    thread.start()
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    os.write(os.open(f"/proc/self/task/{thread.native_id}/comm", flags), b"cuda-EvtHandlr")

def command(device):
    try:
        fcntl.ioctl(os.open(device, os.O_RDWR), 0x46D2)
    except OSError as error:
        if error.errno != errno.ENOTTY:  # That is the device's own answer, so the call has reached it.
            raise

accesses = {
    "name a thread": name_a_thread,
    **{device: lambda device=device: command(device) for device in sys.argv[3:]},
    "load its library": Path("/usr/local/nvidia/lib64/libcuda.so.1").read_bytes,
    "read the device numbers": Path("/proc/devices").read_bytes,
    "read the least address": Path("/proc/sys/vm/mmap_min_addr").read_bytes,
    "open a local socket": lambda: socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET),
}
worked = {}
for name, access in accesses.items():
    try:
        worked[name] = access() or True
    except PermissionError:
        worked[name] = False
print(json.dumps({name: bool(result) for name, result in worked.items()}))
"""
DEVICES = ("/dev/nvidiactl", "/dev/nvidia0", "/dev/nvidia-uvm", "/dev/nvidia-caps/nvidia-cap1", "/dev/dxg")
# In a mount namespace of its own, /dev/full stands for each of the driver's devices.
WITH_A_DRIVERS_FILES = f"""set -e
mkdir dev && mount --rbind /dev dev && mount -t tmpfs none /dev && mkdir /dev/nvidia-caps
for name in null zero urandom; do touch /dev/$name; mount --bind dev/$name /dev/$name; done
for device in {" ".join(DEVICES)}; do touch $device; mount --bind dev/full $device; done
mkdir local && mount --rbind /usr/local local && mount -t tmpfs none /usr/local
for path in local/*; do [ -d $path ] && mkdir /usr/$path && mount --rbind $path /usr/$path; done
mkdir -p /usr/local/nvidia && mount -t tmpfs none /usr/local/nvidia
mkdir /usr/local/nvidia/lib64 && echo library > /usr/local/nvidia/lib64/libcuda.so.1
exec "$@"
"""


@pytest.mark.parametrize("gpu", ["with", "without"])
@pytest.mark.usefixtures("full_sandbox")
def test_only_a_step_with_a_gpu_may_do_what_nvidias_driver_does(tmp_path, find_program, gpu):
    Workspace(tmp_path / "job").create()
    namespace = [find_program("unshare"), "--map-root-user", "--mount", "sh", "-c", WITH_A_DRIVERS_FILES, "sh"]
    script = [sys.executable, "-c", AS_THE_DRIVER, tmp_path / "job", gpu, *DEVICES]

    result = subprocess.run([*namespace, *script], capture_output=True, text=True, cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    worked = json.loads(result.stdout)
    assert worked == dict.fromkeys(worked, gpu == "with")


@pytest.mark.usefixtures("full_sandbox")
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
