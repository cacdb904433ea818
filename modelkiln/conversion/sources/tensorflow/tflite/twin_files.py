"""The files of a hybrid model's twin, and the proof that rewriting the upload into them loses nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.core.runner import Runner
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer, hybrid
from modelkiln.conversion.sources.tensorflow.tflite.selection import USE_ITS_SOURCE


class TwinFiles(NamedTuple):
    """The upload as we read and write it, before and after its weights are expanded."""

    copy: Path
    twin: Path


def write_twin(file: File, scratch: Path) -> TwinFiles:
    model = flatbuffer.read(file)  # Afresh, so that it shares nothing with the exporter's copy.
    copy = flatbuffer.write(model, scratch / "copy.tflite")
    hybrid.dequantise_weights(model)
    return TwinFiles(copy, flatbuffer.write(model, scratch / "twin.tflite"))


@dataclass(frozen=True)
class UploadWithCopy:
    """A runner for the upload, which refuses the model unless our copy gives exactly the same.

    The twin and the export both come through our reader, and the upload's own rounding would hide a small fault in it.
    """

    upload: Runner
    copy: Runner

    def reset(self) -> None:
        self.upload.reset()
        self.copy.reset()

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        results, copied = self.upload.run(feed, names), self.copy.run(feed, names)
        for name in names:
            if not np.array_equal(results[name], copied[name], equal_nan=True):
                message = f"Reading the file and writing it again changes {name}, so a conversion cannot be checked."
                raise ModelkilnError("unsupported_op", message, USE_ITS_SOURCE)
        return results
