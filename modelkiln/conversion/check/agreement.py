"""How close a reduced model's results are, in the measures that its users go by."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from modelkiln.conversion.core.tensors import Array


@dataclass(frozen=True)
class Agreement:
    """Sums over one call of one output. Each pair is a total and what it is to be divided by."""

    top1: tuple[float, float] | None
    cosine: tuple[float, float] | None = None
    squared_error: tuple[float, float] | None = None


def agreement_of(expected: Array, actual: Array) -> Agreement | None:
    if expected.shape != actual.shape or not expected.size:
        return None
    if expected.dtype.kind != "f" or not (np.isfinite(expected).all() and np.isfinite(actual).all()):
        return Agreement(_top1(expected, actual))
    wanted, got = expected.astype(np.float64), actual.astype(np.float64)
    squared = float(np.square(got - wanted).sum()), float(wanted.var()) * wanted.size
    return Agreement(_top1(expected, actual), _cosine(wanted, got), squared)


def _top1(expected: Array, actual: Array) -> tuple[float, float] | None:
    """The counts for an output that has a score for each class of each example, or the classes themselves."""
    if expected.dtype.kind == "f" and expected.ndim == 2 and expected.shape[1] > 1:
        expected, actual = expected.argmax(1), actual.argmax(1)
    is_classes = expected.dtype.kind in "iu" and expected.ndim == 1
    return (int(np.sum(expected == actual)), len(expected)) if is_classes else None


def _cosine(expected: Array, actual: Array) -> tuple[float, float] | None:
    """For an output that may hold an embedding for each example, or for each token."""
    if expected.ndim not in (2, 3) or expected.shape[-1] < 2:
        return None
    own, other = np.linalg.norm(expected, axis=-1), np.linalg.norm(actual, axis=-1)
    cosines = np.sum(expected * actual, axis=-1) / np.maximum(own * other, np.finfo(np.float64).tiny)
    return float(cosines[own > 0].sum()), int(np.sum(own > 0))


def overall(calls: Sequence[Agreement | None]) -> dict[str, float | None]:
    """The report's figures over all calls, by their fields. One that some call lacks is None."""

    def share(field: str) -> float | None:
        pairs = [getattr(each, field, None) for each in calls]
        whole = 0 if None in pairs else sum(pair[1] for pair in pairs if pair)
        return sum(pair[0] for pair in pairs if pair) / whole if whole else None

    squared = share("squared_error")
    return {
        "top1_agreement": share("top1"),
        "cosine_similarity": share("cosine"),
        "relative_error": None if squared is None else math.sqrt(squared),
    }
