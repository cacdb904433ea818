"""What is installed: the libraries that decide what a conversion gives, and the formats that they can read."""

import contextlib
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import get_args

from modelkiln.contract.report import Format

_LIBRARIES = (
    *("modelkiln", "tensorflow", "tf-keras", "keras", "tf2onnx", "ai-edge-litert", "onnx", "onnx-ir", "onnxruntime"),
    *("torch", "onnxscript", "paddlepaddle", "paddle2onnx", "tensorrt-cu13", "tensorrt-cu12", "tensorrt-rtx-cu13"),
)
_EXTRAS: dict[Format, tuple[str, set[str]]] = {
    "pytorch": ("torch", {"torch", "onnxscript"}),
    "paddle": ("paddle", {"paddlepaddle", "paddle2onnx"}),
}


@cache
def library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def missing_extra(source_format: Format) -> str | None:
    extra, libraries = _EXTRAS.get(source_format, (None, set()))
    return None if libraries <= library_versions().keys() else extra


def readable_formats() -> list[Format]:
    return [source_format for source_format in get_args(Format) if not missing_extra(source_format)]
