"""Read the shapes and types that a module was traced with.

PyTorch's loader loses them if they were on a GPU, or if the module writes to a buffer or an input.
"""

import logging
import pickle
import zipfile
from typing import Any

import torch

from modelkiln.conversion.recognise.found import File

_STORAGE_TYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "QUInt8": torch.quint8,
    "QInt8": torch.qint8,
}
# All that the pickle may name. None of it is imported.
_GLOBALS: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": lambda dtype, _offset, sizes, *_: torch.empty(sizes, dtype=dtype, device="meta"),
    "torch._utils._rebuild_qtensor": lambda dtype, *_: torch.quantize_per_tensor(torch.empty(0), 1.0, 0, dtype),
    "torch.per_tensor_affine": None,
    "torch.jit._pickle.restore_type_tag": lambda content, _tag: content,
    "torch.jit._pickle.build_tensorlist": list,
    "collections.OrderedDict": dict,
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGE_TYPES.items()},
}

_log = logging.getLogger(__name__)


def read_traced_inputs(file: File) -> list[Any] | None:
    """The arguments of forward(), without their contents. A script has none, and nor has an old trace."""
    with zipfile.ZipFile(file.path) as archive:
        name = next((name for name in archive.namelist() if name.partition("/")[2] == "traced_inputs.pkl"), None)
        try:
            return list(_Reader(archive.open(name)).load()["forward"]) if name else None
        except MemoryError:
            raise
        except Exception:  # Unpickling raises whatever it trips over.
            _log.exception("The traced inputs of %s cannot be read", file.name)
            return None


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _GLOBALS[f"{module}.{name}"]

    def persistent_load(self, storage: Any) -> Any:
        return storage[1]  # Its type.
