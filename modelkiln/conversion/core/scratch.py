"""Files in the scratch folder that last only while something refers to them, and the return of unused memory."""

import contextlib
import ctypes
import gc
import shutil
import tempfile
import weakref
from pathlib import Path, PosixPath

LARGE_WEIGHTS = 2**27  # Bytes. From here on, a spare copy of a model's weights costs more than the time to avoid it.
_PREFIX = "onnx-"
_M_MMAP_THRESHOLD = -3
_OWN_MAPPING_BYTES = (
    2**22
)  # A block of this size goes back to the system when it is freed. glibc would raise it to 32 MB.


class ScratchPath(PosixPath):
    """A path whose file is deleted when this object goes. A path or a string that is made from it keeps nothing."""

    keeper: "ScratchPath"  # For a further file in a folder: the path that the folder was made for.


def new_path(name: str) -> ScratchPath:
    """A path in a new folder, which goes with it."""
    path = ScratchPath(tempfile.mkdtemp(prefix=_PREFIX), name)
    weakref.finalize(path, shutil.rmtree, str(path.parent), ignore_errors=True)
    return path


def path_beside(other: ScratchPath) -> ScratchPath:
    """A path in the same folder, which it keeps. Files whose names begin with its name go with it."""
    with tempfile.NamedTemporaryFile(dir=other.parent, suffix=".onnx", delete=False) as file:
        path = ScratchPath(file.name)
    path.keeper = other
    weakref.finalize(path, _remove, Path(file.name))
    return path


def _remove(path: Path) -> None:
    for file in path.parent.glob(f"{path.name}*"):
        file.unlink(missing_ok=True)


def remove_all() -> None:
    """Delete every such file of this step now. No model that has been loaded from one may be used afterwards."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        shutil.rmtree(folder, ignore_errors=True)


def release_unused(weight_bytes: int) -> None:
    """Free what only cycles of references still hold, as every graph does, if the weights make that worth its time."""
    if weight_bytes >= LARGE_WEIGHTS:
        gc.collect()
        with contextlib.suppress(AttributeError):  # Only glibc has these, and only glibc keeps so much.
            libc = ctypes.CDLL(None)
            libc.malloc_trim(0)
            libc.mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
