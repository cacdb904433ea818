"""Make samples from WAV files."""

import math
import struct
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.tensors import Array, Tensors
from modelkiln.conversion.preprocessing.files import MOST_TENSOR_BYTES, needs_preprocess, share, spread, unreadable
from modelkiln.conversion.preprocessing.preparation import Preparation
from modelkiln.conversion.recognise.found import File

_MOST_FILES = 256
_MOST_FILE_BYTES = 2**28
_MOST_SECONDS = 30
_RATES = range(1000, 384_001)
_MOST_WINDOWS = 4096
_FROM_AN_EXTRACTOR = {"input_values", "input_features"}
_INT16_SCALE = 2**15


@dataclass(frozen=True)
class _Sound:
    values: Array  # One channel, in -1…1.
    rate: int

    def at(self, rate: int) -> Array:
        if rate == self.rate:
            return self.values
        resampled: Array = import_module("scipy.signal").resample_poly(
            self.values, rate, self.rate
        )  # It is slow to import.
        return resampled


def from_sounds(files: list[File], preparation: Preparation) -> Tensors:
    taken = files[:_MOST_FILES] if preparation.is_a_stream else spread(files, _MOST_FILES)
    extractor = preparation.processors.feature_extractor if _FROM_AN_EXTRACTOR & preparation.inputs.keys() else None
    candidates = [spec for spec in preparation.inputs.values() if _takes_a_waveform(spec)]
    if not extractor and len(candidates) != 1:
        return {}
    rate = extractor.sampling_rate if extractor else preparation.asked.sampling_rate or _sound_of(taken[0]).rate
    taken = taken[: max(MOST_TENSOR_BYTES // (4 * _MOST_SECONDS * rate), 1)]
    waves = []
    for file in taken:
        sound = _sound_of(file)
        if sound.rate != rate and not (extractor or preparation.asked.sampling_rate):
            message = f"{taken[0].name} has a sampling rate of {rate} Hz, but {file.name} has {sound.rate} Hz."
            raise needs_preprocess(message, "Give the model's rate in `preprocess.sampling_rate`.", "sampling_rate")
        waves.append(sound.at(rate))
    counted = f"{share(len(taken), len(files), 'sound')} at {rate} Hz"
    if extractor:
        preparation.say(f"Made the samples from {counted}, with {type(extractor).__name__}.", "The folder has it.")
        overruled = ["scale", *["sampling_rate"] * (preparation.asked.sampling_rate != rate)]
        preparation.leave_unused(overruled, "the folder's feature extractor prepares the sounds")
        return preparation.taken_from(_extracted(extractor, waves))
    (spec,) = candidates
    scale = preparation.asked.scale or (_INT16_SCALE if spec.dtype == "int16" else None)
    if scale is None:
        hint = 'Send {"preprocess": {"scale": 1}} for -1…1, or {"scale": 32768} for the range of int16.'
        raise needs_preprocess(f"Nothing in the upload says how sound is scaled for {spec.name}.", hint, "scale")
    examples = _examples(spec, waves, files) * scale
    summary = f"The samples for {spec.name} are {len(examples)} segments of {counted}, in -{scale:g}…{scale:g}."
    preparation.say(summary, "It is the only input that can take a waveform.")
    return {spec.name: np.rint(examples).clip(-_INT16_SCALE, _INT16_SCALE - 1) if spec.dtype == "int16" else examples}


def _sound_of(file: File) -> _Sound:
    if file.path.stat().st_size > _MOST_FILE_BYTES:
        message = f"The sample {file.name} is larger than {_MOST_FILE_BYTES:,} bytes."
        raise ModelkilnError(
            "limit_exceeded", message, f"Send its first {_MOST_SECONDS} seconds, which are all that is used."
        )
    try:
        rate, stored = import_module("scipy.io.wavfile").read(file.path)
    except (ValueError, struct.error, EOFError, ZeroDivisionError, UnboundLocalError) as error:
        raise unreadable(file, f"it is not a complete WAV file of PCM or float values ({gist(error, 120)})") from error
    if rate not in _RATES or not stored.size:
        raise unreadable(file, f"it has {len(stored)} values at a sampling rate of {rate} Hz")
    values = stored[: _MOST_SECONDS * rate].astype(np.float32)
    if stored.dtype.kind in "iu":
        half = 2 ** (8 * stored.itemsize - 1)
        values = values / half - (stored.dtype.kind == "u")
    return _Sound(values.reshape(len(values), -1).mean(axis=1), rate)


def _extracted(extractor: Any, waves: list[Array]) -> Tensors:
    # Whisper's pads to the one length that its model takes, unless it is told to pad otherwise.
    padding = {} if hasattr(extractor, "chunk_length") else {"padding": True}
    try:
        given = extractor(waves, sampling_rate=extractor.sampling_rate, return_tensors="np", **padding)
    except MemoryError:
        raise
    except Exception as error:  # It raises whatever it trips over.
        message = f"{type(extractor).__name__} cannot prepare the samples: {gist(error)}"
        raise ModelkilnError(
            "invalid_options", message, "Send the preprocessed inputs as arrays in an .npz file."
        ) from error
    return {name: np.asarray(array) for name, array in given.items()}


def _takes_a_waveform(spec: TensorSpec) -> bool:
    """Whether it holds reals or int16, with only one axis of an example that is not 1."""
    shape = spec.shape or []
    long_axes = [size for size in (shape[1:] or shape) if size != 1]
    return (spec.dtype.startswith("float") or spec.dtype == "int16") and len(long_axes) == 1


def _examples(spec: TensorSpec, waves: list[Array], files: list[File]) -> Array:
    """Consecutive stretches of the input's length. If that is free, each sound cut to the shortest."""
    sizes = (spec.shape or [])[1:] or spec.shape or []
    fixed = math.prod(size for size in sizes if isinstance(size, int))
    if fixed == 1:
        length = min(map(len, waves))
        stretches = [wave[:length] for wave in waves]
    else:
        length = fixed
        stretches = [wave[at : at + length] for wave in waves for at in range(0, len(wave) - length + 1, length)]
    if not stretches:
        message = f"{spec.name} takes {length:,} values, and {listed(file.name for file in files)} have fewer."
        raise ModelkilnError("invalid_options", message, "Send longer sounds.")
    return np.stack(stretches[:_MOST_WINDOWS]).reshape(-1, *(1 if size == 1 else length for size in sizes))
