"""Make a speech model's inputs, with its feature extractor if the folder has one."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelkiln.contract.edits import Edit
from modelkiln.conversion.core.original import PreparedFeed
from modelkiln.conversion.core.tensors import Array, Tensors

_SHORT = 0.4507  # Seconds.


@dataclass(frozen=True)
class RandomSpectra:
    """A stand-in for a feature extractor, where the configuration fixes the shape of what that gives."""

    name: str
    shape: tuple[int, int]
    sampling_rate = 16000

    def __call__(self, sounds: Sequence[Array], **_settings: Any) -> Tensors:
        return {self.name: np.random.default_rng(len(sounds[0])).standard_normal((len(sounds), *self.shape))}


class Sound:
    """The samples or the spectra that a feature extractor gives and a model takes, with their mask."""

    name = "audio"

    def __init__(self, extractor: Any, arguments: Collection[str], frame_samples: int | None = None) -> None:
        """`frame_samples` is the number of samples from one of the model's frames to the next, if it frames them."""
        self._frame_samples = frame_samples
        self._extractor, self._arguments, self._random = extractor, arguments, np.random.default_rng(0)
        self.usual_sizes: dict[str, int] = {}
        short, long = self.usual(), self._feed([0.9, 0.4])
        symbol = "samples" if any(array.ndim == 2 and array.dtype.kind == "f" for array in short.values()) else "frames"
        self.axes = {
            name: [
                symbol if size != other else None
                for size, other in zip(array.shape[1:], long[name].shape[1:], strict=True)
            ]
            for name, array in short.items()
        }

    def usual(self) -> Tensors:
        return self._feed([0.5])

    def at_other_sizes(self) -> Iterator[Tensors]:
        yield self._feed([0.4131, 0.3])
        yield self._feed([0.5773, 0.41])

    def trials(self, is_free: bool) -> list[PreparedFeed]:
        # A model that pools its frames, as SEW does, pads where their number leaves a remainder.
        frame = (self._frame_samples or 0) * is_free / self._extractor.sampling_rate
        return [
            PreparedFeed("a second of sound", self._feed([1])),
            PreparedFeed("sounds padded to one length", self._feed([_SHORT, 0.25, 0.33])),
            *[PreparedFeed("a longer sound", self._feed([3.3011]))] * is_free,
            *(PreparedFeed("another number of frames", self._feed([_SHORT + at * frame])) for at in (1, 2) if frame),
        ]

    def doubts(self) -> list[Edit]:
        return []

    def _feed(self, seconds: Sequence[float]) -> Tensors:
        rate = self._extractor.sampling_rate
        sounds = [self._voice(round(each * rate), rate) for each in seconds]
        # Whisper's pads to the one length that its model takes, unless it is told to pad otherwise.
        padding = {} if hasattr(self._extractor, "chunk_length") else {"padding": True}
        given = self._extractor(sounds, sampling_rate=rate, return_tensors="pt", **padding)
        arrays = {name: np.asarray(given[name]) for name in self._arguments if name in given}
        return {
            name: array.astype(np.float32 if array.dtype.kind == "f" else array.dtype) for name, array in arrays.items()
        }

    def _voice(self, count: int, rate: int) -> Array:
        """Harmonics of a gliding pitch that swell and fade, over a little noise."""
        time = np.arange(count) / rate
        phase = 2 * np.pi * self._random.uniform(90, 240) * (time + 0.02 * np.sin(7 * time))
        tone = sum(self._random.random() * np.sin(number * phase) / number for number in range(1, 13))
        voice: Array = 0.2 * tone * np.sin(9 * time) ** 2 + 0.01 * self._random.standard_normal(count)
        return voice.astype(np.float32)
