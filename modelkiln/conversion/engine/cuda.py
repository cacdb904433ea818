"""The CUDA runtime: start it, read its clock, and tell a fault of the machine from one of the model."""

import contextlib
import ctypes
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path

from modelkiln.contract.errors import gist, machine_fault

# The values of cudaError_t that no model can cause on a sound machine with room to spare. An illegal access is not
# among them, since it follows the engine to the next machine.
_MACHINE_STATUSES = (
    *(2, 46, 100, 101),  # No memory, or no device to be had.
    *(3, 304, 802, 999),  # The driver did not start, or has failed since.
    *(34, 35, 36, 222, 803, 804),  # The driver is a stub, too old, or not the kernel module's.
    *(214, 220),  # The hardware is damaged.
)
_STATUS = re.compile(r"(?:CUDA Error:|cudaError|failure with error:) (\d+)")
_OUT_OF_MEMORY = re.compile("OutOfMemory|Device memory is insufficient")


@cache
def _runtime() -> ctypes.CDLL:
    """The libcudart that Polygraphy uses. It does not look where CUDA 13's wheel has it, unless told to."""
    from polygraphy import cuda  # It comes with the `tensorrt` extra alone.

    folders = [os.environ.get("LD_LIBRARY_PATH", "")]
    with contextlib.suppress(PackageNotFoundError):
        libraries = (file for file in files("nvidia-cuda-runtime") or () if file.name.startswith("libcudart.so"))
        folders += [str(Path(file.locate()).parent) for file in libraries]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    library: ctypes.CDLL = cuda.wrapper().handle
    library.cudaGetErrorName.restype = library.cudaGetErrorString.restype = ctypes.c_char_p
    return library


def describe(status: int) -> str:
    """A status in CUDA's own words."""
    return f"{_meaning(status)} ({_runtime().cudaGetErrorName(status).decode()})"


def _meaning(status: int) -> str:
    return str(_runtime().cudaGetErrorString(status).decode())


def in_words(message: str) -> str:
    """A library's message, or CUDA's words for the status if the message has only its number."""
    return describe(int(found[1])) if (found := _STATUS.search(message)) else message


def start() -> None:
    """Make a context on the GPU. TensorRT would do so itself, and say much less if it failed."""
    try:
        status = _runtime().cudaFree(None)
    except (ImportError, OSError) as error:
        raise machine_fault(f"The CUDA runtime cannot be loaded: {gist(error)}.") from error
    if status:
        raise machine_fault(f"CUDA does not start: {describe(status)}.")


def raise_machine_fault(messages: Sequence[str]) -> None:
    """After a failure, raise if the machine is at fault. `messages` are what the libraries said about it."""
    statuses = [_runtime().cudaPeekAtLastError(), _runtime().cudaDeviceSynchronize()]
    for message in messages:
        statuses += map(int, _STATUS.findall(message))
        if "cuda" in message.lower():
            statuses += [status for status in _MACHINE_STATUSES if _meaning(status) in message]
        if _OUT_OF_MEMORY.search(message):
            statuses.append(2)
    for status in (status for status in statuses if status in _MACHINE_STATUSES):
        raise machine_fault(f"The GPU failed: {describe(status)}.")


def elapsed_ms(stream: int, enqueue: Callable[[], None]) -> float:
    """The time that the GPU takes over the work that `enqueue` puts on a stream."""
    runtime, elapsed = _runtime(), ctypes.c_float()
    with _event() as begun, _event() as ended:
        _check(runtime.cudaEventRecord(begun, ctypes.c_void_p(stream)))
        enqueue()
        _check(runtime.cudaEventRecord(ended, ctypes.c_void_p(stream)))
        _check(runtime.cudaEventSynchronize(ended))
        _check(runtime.cudaEventElapsedTime(ctypes.byref(elapsed), begun, ended))
    return elapsed.value


@contextlib.contextmanager
def _event() -> Iterator[ctypes.c_void_p]:
    event = ctypes.c_void_p()
    _check(_runtime().cudaEventCreate(ctypes.byref(event)))
    try:
        yield event
    finally:
        _runtime().cudaEventDestroy(event)


def _check(status: int) -> None:
    from polygraphy import cuda

    cuda.wrapper().check(status)
