"""`validation.npz`: the trials' inputs and the original's outputs."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.core.trial import Call, Trial


def _prefix(trial: int, call: int) -> str:
    """A trial's first call is stored under `s0`, and its later ones under `s0.1`, `s0.2` and so on."""
    return f"s{trial}.{call}" if call else f"s{trial}"


def write(path: Path, trials: Sequence[Trial]) -> None:
    arrays = {
        # Object arrays could only be stored as pickles.
        f"{_prefix(number, position)}/{side}/{name}": array.astype(str) if array.dtype == object else array
        for number, trial in enumerate(trials)
        for position, call in enumerate(trial.calls)
        for side, tensors in (("in", call.feed), ("out", call.expected))
        for name, array in tensors.items()
    }
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)
    draft.rename(path)


def read(path: Path, numbers: Sequence[int]) -> list[Trial]:
    with np.load(path, allow_pickle=False) as arrays:
        stored = {key.partition("/")[0] for key in arrays.files}

        def under(prefix: str) -> Tensors:
            return {key.removeprefix(prefix): arrays[key] for key in arrays.files if key.startswith(prefix)}

        def calls(number: int) -> list[Call]:
            prefixes = itertools.takewhile(stored.__contains__, (_prefix(number, at) for at in itertools.count()))
            return [Call(under(f"{prefix}/in/"), under(f"{prefix}/out/")) for prefix in prefixes]

        return [Trial(f"trial {number} of {path.name}", calls(number)) for number in numbers]
