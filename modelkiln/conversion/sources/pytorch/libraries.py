"""Operators from outside PyTorch's core: load those that we convert, and name the rest."""

import importlib
import logging
import re
import zipfile
from collections.abc import Iterator

import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.sources.pytorch import torchvision_kernels

_IN_A_SCRIPT = re.compile(r"(?<![\w.])ops\.(\w+)\.(\w+)\(")
_IN_A_PROGRAM = re.compile(r'"(?:target|as_operator)": ?"torch\.ops\.(\w+)\.(\w+)')
_IN_AN_ERROR = re.compile(r"(?:Unknown builtin op: |Unknown type name '__torch__\.torch\.classes\.)(\w+)(?:::|\.)(\w+)")
# Libraries that register their operators under another name than their own.
_LIBRARIES = {
    **dict.fromkeys(("_caffe2", "caffe2"), "Caffe2"),
    **dict.fromkeys(("image", "video_reader"), "torchvision"),
    **dict.fromkeys(("aten", "prim", "quantized"), f"another release of PyTorch than {torch.__version__}"),
    **dict.fromkeys(("prepacked", "xnnpack", "vulkan_prepack", "metal_prepack"), "PyTorch's optimize_for_mobile()"),
    "tensorrt": "Torch-TensorRT",
}
_HINT = (
    "Save the model without that library's layers: write them with PyTorch's own operators, or run that step outside "
    "the model. If a tool has compiled or optimised the model, upload the version from before that."
)

_log = logging.getLogger(__name__)


def provide_operators(file: File) -> Iterator[Edit]:
    """Register the operators that the file needs and that we convert. Nothing that it names is imported."""
    used = _operators_in(file)
    if any(library == "quantized_decomposed" for library, _ in used):
        importlib.import_module("torch.ao.quantization.fx._decomposed")
    names = [f"{library}::{name}" for library, name in used if library == "torchvision"]
    if names and not has_torchvision():
        summary = f"torchvision is not available here, so the check ran our own implementation of {listed(names)}."
        evidence = "It is independent of the ONNX translation, and tested against torchvision's."
        yield Edit.inferred("compatibility", summary, evidence, names).on_both_sides()


def refuse_missing_operators(file: File, error: str) -> None:
    """Raise the true cause of a failure to load, if the file is sound and needs operators that are not here."""
    used = _operators_in(file)
    if "itemsize" in error and (narrow := [f"quantized::{name}" for _, name in used if name.endswith("_4bit")]):
        message = f"{file.name} has a four-bit table for {listed(narrow)}, which PyTorch saves and cannot load again."
        hint = "Upload the model with its embeddings in eight bits or in float."
        raise ModelkilnError("unsupported_op", message, hint, operators={name: [] for name in narrow})
    missing = [(library, name) for library, name in used if not hasattr(getattr(torch.ops, library), name)]
    if not (missing := list(dict.fromkeys([*_IN_AN_ERROR.findall(error), *missing]))):
        return
    names = [f"{library}::{name}" for library, name in missing]
    libraries = dict.fromkeys(_LIBRARIES.get(library, library) for library, _ in missing)
    message = f"{file.name} uses {listed(names)} from {listed(libraries)}, which cannot be converted to ONNX."
    raise ModelkilnError("unsupported_op", message, _HINT, operators={name: [] for name in names})


def _operators_in(file: File) -> list[tuple[str, str]]:
    found = set[tuple[str, str]]()
    with zipfile.ZipFile(file.path) as archive:
        for name in (name for name in archive.namelist() if name.endswith((".json", ".py")) and "/extra/" not in name):
            pattern = _IN_A_SCRIPT if name.endswith(".py") else _IN_A_PROGRAM
            found.update(pattern.findall(archive.read(name).decode(errors="replace")))
    return sorted(each for each in found if each[0] not in ("higher_order", "prim"))


def has_torchvision() -> bool:
    """Import it, or else register our own kernels under its names."""
    if not torchvision_kernels.are_registered():
        try:
            importlib.import_module("torchvision")
        except Exception as error:  # Beside another build of PyTorch than its own, it raises whatever it trips over.
            _log.info("torchvision cannot be imported: %r", error)
        if not hasattr(torch.ops.torchvision, "nms"):
            torchvision_kernels.register()
    return not torchvision_kernels.are_registered()
