"""What recognising hands to a source."""

import re
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path, PurePosixPath

from modelkiln.contract.errors import Failure, ModelkilnError
from modelkiln.contract.report import Format


class Kind(Enum):
    """What one file holds. The value describes it to the user."""

    SAVED_MODEL = "a SavedModel"
    META_GRAPH = "a checkpoint's graph"
    FROZEN_GRAPH = "a frozen TensorFlow graph"
    BARE_GRAPH = "a TensorFlow graph without its weights"
    CHECKPOINT_TABLE = "a checkpoint's weights"
    KERAS_H5 = "a Keras model"
    KERAS_ZIP = "a Keras archive"
    KERAS_JSON = "a Keras architecture"
    KERAS_WEIGHTS = "Keras weights"
    ONNX = "an ONNX model"
    ZIP = "a zip archive"
    TAR = "a tar archive"
    COMPRESSED = "a compressed file"
    SEVEN_ZIP = "a 7z archive, which Modelkiln does not open"
    RAR = "a RAR archive, which Modelkiln does not open"
    DAMAGED = "damaged or cut short"
    EMPTY = "empty"
    LFS_POINTER = "a Git LFS pointer"
    WEB_PAGE = "a web page"
    UTF16_TEXT = "text saved as UTF-16"
    TFLITE = "a TensorFlow Lite model"
    TORCHSCRIPT = "a TorchScript model"
    TORCH_EXPORT = "a torch.export archive"
    TORCH_PICKLE = "a pickle from torch.save()"
    PADDLE = "a Paddle inference model"
    PADDLE_WEIGHTS = "a Paddle model's weights"
    TFJS_GRAPH = "a TensorFlow.js graph model"
    TFJS_LAYERS = "a TensorFlow.js layers model"
    TFJS_OLD_GRAPH = "the graph of a TensorFlow.js model, without its weights"
    TFJS_MANIFEST = "a TensorFlow.js weights manifest"
    HUB_CONFIG = "a Hugging Face model's configuration"
    HUB_MODULES = "a sentence-transformers model's list of modules"
    SAFETENSORS = "weights in the safetensors format"
    PICKLE = "a Python pickle"
    OTHER = "not a model"


@dataclass(frozen=True)
class File:
    """One uploaded file, or one member of an uploaded archive."""

    name: str  # As the user knows it. An archive's members are named as if they had been uploaded loose.
    path: Path
    kind: Kind
    fault: Failure | None = field(default=None, compare=False)  # Why an archive could not be unpacked.

    @property
    def folder(self) -> PurePosixPath:
        return PurePosixPath(self.name).parent

    def damaged(self, detail: str = "") -> ModelkilnError:
        if self.fault:
            return ModelkilnError(self.fault.code, self.fault.message, self.fault.hint)
        return ModelkilnError(
            "corrupt_model",
            f"{self.name} is damaged or cut short ({self.path.stat().st_size:,} bytes). {detail}".strip(),
            "Compare its size with the original file's. Then copy or save it again, and upload the new file.",
        )


@dataclass(frozen=True)
class Checkpoint:
    """The files of one TensorFlow checkpoint."""

    prefix: str
    parts: dict[str, File]  # By the ending that TensorFlow expects after the prefix.

    @property
    def name(self) -> str:
        return self.prefix


@dataclass(frozen=True)
class FoundModel:
    """The model to convert: its format and its files."""

    format: Format
    main: File
    checkpoint: Checkpoint | None = None
    weights: File | None = None
    others: list[File] = field(default_factory=list)  # Where a source looks for assets and external data.
    also_read: list[File] = field(default_factory=list)  # A source adds those of `others` that it uses.

    @property
    def files(self) -> list[File]:
        checkpoint = self.checkpoint.parts.values() if self.checkpoint else ()
        return [self.main, *checkpoint, *filter(None, [self.weights]), *self.also_read]


def natural_order(name: str) -> list[int | str]:
    """A sort key under which step 1000 comes after step 900."""
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"([0-9]+)", name))]
