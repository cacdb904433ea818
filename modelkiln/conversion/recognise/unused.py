"""Name the uploaded files that could hold a model or weights, and were not used."""

import re
from pathlib import PurePosixPath

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.contract.options import Options
from modelkiln.contract.report import Findings
from modelkiln.conversion.recognise.checkpoints import find_checkpoints
from modelkiln.conversion.recognise.folders import FOLDER_KINDS
from modelkiln.conversion.recognise.found import File, FoundModel, Kind

_WEIGHTS = {Kind.KERAS_WEIGHTS, Kind.TORCH_PICKLE, Kind.SAFETENSORS, Kind.PADDLE_WEIGHTS}
_GOES_BY_NAME = {Kind.OTHER, Kind.EMPTY, Kind.WEB_PAGE, Kind.UTF16_TEXT, Kind.LFS_POINTER, Kind.DAMAGED, Kind.PICKLE}
# Nothing here reads these, so their endings are all that there is to go by.
_WEIGHTS_ENDING = re.compile(r".*\.(safetensors|pdparams|pth?|ckpt|h5|hdf5|keras|weights|msgpack)", re.I | re.S)
_MODEL_ENDING = re.compile(
    r".*\.(np[yz]|bin|pb|onnx|(onnx[._])?data|tflite|pt2|caffemodel|params|gguf|joblib|engine|plan|mlmodel|t7|mat)"
    r"|.*-shard\d+of\d+",
    re.I | re.S,
)
_PARTS_OF_A_SAVED_MODEL = {"fingerprint.pb", "keras_metadata.pb"}


def record_skipped_archives(files: list[File], findings: Findings) -> None:
    """Warn of what could not be opened. It may hold the very model or weights that were meant."""
    for file in files:
        if file.kind in (Kind.DAMAGED, Kind.SEVEN_ZIP, Kind.RAR) and len(files) > 1:
            why = file.fault.message if file.fault else f"{file.name} is {file.kind.value}."
            summary = f"{why.rstrip('.')}. It was skipped. If the model needs its contents, upload them again."
            findings.record(Edit.assumed("unused_files", summary, "It cannot be read.", [file.name]))


def record_unused_files(found: FoundModel, options: Options, findings: Findings) -> None:
    """List them in `findings`. Weights that no edit accounts for may be the ones that the author meant."""
    unused = [file for file in found.others if file not in found.files]
    checkpoints = find_checkpoints(unused)
    parts = [file for checkpoint in checkpoints for file in checkpoint.parts.values()]
    findings.unused_files = [file.name for file in unused if file in parts or _may_hold_a_model(file)]

    accounted = {place for edit in findings.edits for place in edit.places}
    weights = [*(each.name for each in checkpoints), *(file.name for file in unused if _holds_weights(file))]
    is_settled = options.weights or options.checkpoint or options.model
    doubtful = [] if is_settled else [name for name in weights if name not in accounted]
    if doubtful:
        summary = (
            f"Did not use {listed(doubtful)}, which may hold other weights for {found.main.name}. If so, save the "
            "model again with them; if not, name the model in `model`."
        )
        evidence = "They could not be shown to equal the model's own weights."
        findings.record(Edit.assumed("unused_files", summary, evidence, doubtful))
    names = [*weights, *(file.name for file in unused if file not in parts and _may_hold_a_model(file))]
    if rest := [name for name in dict.fromkeys(names) if name not in accounted and name not in doubtful]:
        evidence = f"{found.main.name} loads without them."
        findings.record(Edit.inferred("unused_files", f"Did not use {listed(rest)}.", evidence, rest))


def _holds_weights(file: File) -> bool:
    return file.kind in _WEIGHTS or (file.kind in _GOES_BY_NAME and bool(_WEIGHTS_ENDING.fullmatch(file.name)))


def _may_hold_a_model(file: File) -> bool:
    if file.kind in FOLDER_KINDS:  # Settings alone. If there are weights for them, those are named.
        return False
    if file.kind not in _GOES_BY_NAME or file.kind in (Kind.DAMAGED, Kind.PICKLE) or _holds_weights(file):
        return True
    return bool(_MODEL_ENDING.fullmatch(file.name)) and PurePosixPath(file.name).name not in _PARTS_OF_A_SAVED_MODEL
