"""`validation.npz`, with the trials' inputs and the original's outputs; and the plain arrays of a first state."""

import itertools
from collections import defaultdict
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
        f"{_prefix(number, position)}/{side}/{name}": array
        for number, trial in enumerate(trials)
        for position, call in enumerate(trial.calls)
        for side, tensors in (("in", call.feed), ("out", call.expected))
        for name, array in tensors.items()
    }
    write_arrays(path, arrays)


def write_arrays(path: Path, arrays: Tensors) -> None:
    # Object arrays could only be stored as pickles.
    arrays = {name: array.astype(str) if array.dtype == object else array for name, array in arrays.items()}
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)
    draft.rename(path)


def read_arrays(path: Path) -> Tensors:
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)


def read(path: Path, numbers: Sequence[int]) -> list[Trial]:
    with np.load(path, allow_pickle=False) as arrays:
        stored = defaultdict[str, list[str]](list)
        for key in arrays.files:
            stored[key.partition("/")[0]].append(key)

        def under(call: str, side: str) -> Tensors:
            prefix = f"{call}/{side}/"
            return {key.removeprefix(prefix): arrays[key] for key in stored[call] if key.startswith(prefix)}

        def calls(number: int) -> list[Call]:
            prefixes = itertools.takewhile(stored.__contains__, (_prefix(number, at) for at in itertools.count()))
            return [Call(under(prefix, "in"), under(prefix, "out")) for prefix in prefixes]

        return [Trial(f"trial {number} of {path.name}", calls(number)) for number in numbers]
