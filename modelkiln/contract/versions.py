"""What is installed: the libraries that decide what a conversion gives, and the formats that they can read."""

import contextlib
import hashlib
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import get_args

from modelkiln.contract.report import Format

_LIBRARIES = (
    *("modelkiln", "tensorflow", "tf-keras", "keras", "tf2onnx", "ai-edge-litert", "onnx", "onnx-ir", "onnxruntime"),
    *("torch", "onnxscript", "paddlepaddle", "paddle2onnx"),
    *("torchvision", "transformers", "sentence-transformers", "timm"),
    *("tensorrt", "tensorrt-cu13", "tensorrt-cu12", "tensorrt-rtx-cu13"),
)
_EXTRAS = {
    "torch": {"torch", "onnxscript"},
    "paddle": {"paddlepaddle", "paddle2onnx"},
    "huggingface": {"torch", "onnxscript", "transformers"},
}
_EXTRA_FOR: dict[Format, str] = {"pytorch": "torch", "paddle": "paddle"}


@cache
def library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


@cache
def installation_digest() -> str:
    """A digest of the libraries' versions and of our conversion code.

    The code itself is hashed, because it may change while its version number does not.
    """
    digest = hashlib.sha256(repr(sorted(library_versions().items())).encode())
    package = Path(__file__).parent.parent
    for path in sorted(path for part in ("contract", "conversion") for path in (package / part).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def missing_extra(source_format: Format) -> str | None:
    extra = _EXTRA_FOR.get(source_format)
    return extra if extra and not has_extra(extra) else None


def has_extra(extra: str) -> bool:
    return _EXTRAS[extra] <= library_versions().keys()


def readable_formats() -> list[Format]:
    return [source_format for source_format in get_args(Format) if not missing_extra(source_format)]
