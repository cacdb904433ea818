"""The libraries that decide what a conversion gives."""

from importlib.metadata import version

_LIBRARIES = ("modelkiln", "tensorflow", "tf-keras", "keras", "tf2onnx", "onnx", "onnx-ir", "onnxruntime")


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}
