"""`validation.npz`: the trials' inputs and the original's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelkiln.conversion.check.reference import Trial
from modelkiln.conversion.sources.interface import Tensors


@dataclass(frozen=True)
class StoredTrial:
    feed: Tensors
    expected: Tensors


def write(path: Path, trials: Sequence[Trial]) -> None:
    arrays = {
        # Object arrays could only be stored as pickles.
        f"s{number}/{side}/{name}": array.astype(str) if array.dtype == object else array
        for number, trial in enumerate(trials)
        for side, tensors in (("in", trial.feed), ("out", trial.expected))
        for name, array in tensors.items()
    }
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)
    draft.rename(path)


def read(path: Path, numbers: Sequence[int]) -> list[StoredTrial]:
    with np.load(path, allow_pickle=False) as arrays:

        def under(prefix: str) -> Tensors:
            return {key.removeprefix(prefix): arrays[key] for key in arrays.files if key.startswith(prefix)}

        return [StoredTrial(under(f"s{number}/in/"), under(f"s{number}/out/")) for number in numbers]
