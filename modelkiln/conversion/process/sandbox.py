"""Confine this process and all that it starts. It must have only one thread, since Landlock misses the others."""

import ctypes
import errno
import os
import resource
import signal
import socket
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import py_landlock
from py_landlock import AccessFs

from modelkiln.contract.memory import default_job_memory
from modelkiln.contract.steps import Confinement, Launch, StepLimits, Workspace

_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo"),
    *("/etc/ld.so.cache", "/etc/localtime", "/dev/urandom", "/dev/zero", "/sys/devices/system", "/sys/fs/cgroup"),
    *("/proc/cpuinfo", "/proc/meminfo", "/proc/self", "/proc/stat"),
)
# GKE mounts the driver's libraries at /usr/local/nvidia. WSL 2 has them under /usr/lib, which every job may read.
_FOR_A_GPU = (
    *("/usr/local/cuda", "/usr/local/nvidia", "/sys"),
    *("/proc/devices", "/proc/driver", "/proc/modules", "/proc/sys"),
)
_GPU_DEVICES = ("nvidia*", "dxg")  # In /dev. WSL 2 has only dxg.
_READ_FILE = AccessFs.READ_FILE | AccessFs.EXECUTE
_OWN_FOLDER = (AccessFs.READ_FILE | AccessFs.READ_DIR | AccessFs.WRITE_FILE | AccessFs.TRUNCATE | AccessFs.REFER) | (
    AccessFs.MAKE_REG | AccessFs.MAKE_DIR | AccessFs.MAKE_SYM | AccessFs.REMOVE_FILE | AccessFs.REMOVE_DIR
)
_REFUSED = (
    *("add_key", "bpf", "io_uring_setup", "keyctl", "mount", "perf_event_open", "pidfd_getfd", "process_vm_readv"),
    *("process_vm_writev", "ptrace", "request_key", "setns", "unshare", "userfaultfd", "truncate"),
    *("setpgid", "setsid"),  # Its process group is what gets killed.
)
# Landlock does not stop these outside the job's folder. Libraries call them when they copy a file, so they
# seem to succeed.
_IGNORED = (
    *("chmod", "fchmod", "fchmodat", "chown", "fchown", "fchownat", "lchown", "utime", "utimes", "utimensat"),
    *("futimesat", "setxattr", "fsetxattr", "lsetxattr", "removexattr", "fremovexattr", "lremovexattr"),
)
_FCHMODAT2 = 452  # The same on every architecture. libseccomp knows it by name only from 2.5.5.
_PR_SET_PDEATHSIG = 1
_CAPABILITIES_VERSION_3 = 0x20080522
_CAP_DAC_OVERRIDE = 1 << 1


@cache
def available() -> Confinement:
    try:
        landlock_abi: int | None = int(py_landlock.get_abi_version())
    except py_landlock.LandlockError:
        landlock_abi = None
    try:
        import pyseccomp
    except (RuntimeError, OSError):  # libseccomp is not installed.
        return Confinement(landlock_abi=landlock_abi)
    return Confinement(landlock_abi=landlock_abi, seccomp=pyseccomp.get_api() > 1)


def confine(launch: Launch, writable: Sequence[Path] = ()) -> None:
    """It may write to the `writable` folders, which are by default the job's `scratch` and `output`."""
    _set_limits(launch.limits)
    if available().landlock_abi:
        _restrict_files(launch, writable)
    libc = ctypes.CDLL(None)
    if os.geteuid() == 0:  # Root could raise its own limits again.
        kept = (ctypes.c_uint32 * 6)(_CAP_DAC_OVERRIDE, _CAP_DAC_OVERRIDE)
        libc.capset((ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION_3, 0), kept)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if available().seccomp:
        _restrict_system_calls(has_gpu=launch.gpu is not None)


def _set_limits(limits: StepLimits) -> None:
    """The memory limit is on data, beyond what the libraries hold already: address space runs far higher."""
    page = os.sysconf("SC_PAGE_SIZE")
    imported = int(Path("/proc/self/statm").read_text().split()[5]) * page
    memory = imported + (limits.job_memory_bytes or default_job_memory(concurrency=1))
    wanted = {resource.RLIMIT_DATA: memory, resource.RLIMIT_FSIZE: limits.max_file_bytes, resource.RLIMIT_CORE: 0}
    for kind, size in wanted.items():
        _, ceiling = resource.getrlimit(kind)
        size = size if ceiling == resource.RLIM_INFINITY else min(size, ceiling)
        resource.setrlimit(kind, (size, size))
    # Each weight that is mapped from a file holds a descriptor, and a model may have more than the usual 1,024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def _restrict_files(launch: Launch, writable: Sequence[Path]) -> None:
    workspace, rules = Workspace(launch.root), py_landlock.Landlock(strict=False)
    gpu_files = _FOR_A_GPU if launch.gpu else ()
    for path in (*_libraries(workspace), *map(Path, gpu_files), *launch.readable, workspace.root):
        if path.exists():
            rules.add_path_rule(path, access=_READ_FILE | AccessFs.READ_DIR if path.is_dir() else _READ_FILE)
    rules.add_path_rule(*writable or (workspace.scratch, workspace.output), access=_OWN_FOLDER)
    rules.add_path_rule(os.devnull, access=AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.TRUNCATE)
    if launch.gpu:
        for device in (path for pattern in _GPU_DEVICES for path in Path("/dev").glob(pattern)):
            rules.add_path_rule(device, access=AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.IOCTL_DEV)
        # The driver names its threads by opening their `comm` with O_TRUNC, and does not start if that fails.
        rules.add_path_rule("/proc/self/task", access=AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.TRUNCATE)
    rules.apply()


def _libraries(workspace: Workspace) -> list[Path]:
    """Not a folder that also holds the service's data or its settings, as a checkout does."""
    package = Path(__file__).resolve().parents[2]
    python = (sys.executable, f"{sys.prefix}/pyvenv.cfg", f"{sys.base_prefix}/lib", *sys.path)
    native = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    paths = [Path(path).resolve() for path in (*_SYSTEM, *python, *native) if path]
    others = (path for path in paths if path != package.parent or path.name.endswith("-packages"))
    return [package, *(path for path in others if not workspace.root.is_relative_to(path))]


def _restrict_system_calls(*, has_gpu: bool) -> None:
    import pyseccomp

    rules, refuse = pyseccomp.SyscallFilter(pyseccomp.ALLOW), pyseccomp.ERRNO(errno.EPERM)
    # NVIDIA's driver opens a local socket as it starts.
    rules.add_rule(refuse, "socket", *([pyseccomp.Arg(0, pyseccomp.NE, socket.AF_UNIX)] if has_gpu else []))
    for name in _REFUSED:
        rules.add_rule(refuse, name)
    for call in (*_IGNORED, _FCHMODAT2):
        rules.add_rule(pyseccomp.ERRNO(0), call)
    rules.add_rule(refuse, "prlimit64", pyseccomp.Arg(0, pyseccomp.NE, 0))  # Another process's limits.
    rules.load()
