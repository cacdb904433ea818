"""Keep the arithmetic that a model's code does on sizes, to find the sizes at which a branch goes the other way."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

_LARGEST_POWER = 20  # Of 2. A larger constant guards against overflow.
_EXACT_POWER = 13  # Every size is tried up to this one.
_MOST_STEPS = 64


@dataclass(frozen=True, eq=False)
class Formula:
    """A function of formulas and constants. Without a function it is a size, which is its one operand."""

    operands: tuple[Any, ...]
    function: Callable[..., Any] | None = None
    settings: Mapping[str, Any] | None = None

    @property
    def sizes(self) -> set[float]:
        if not self.function:
            return set(self.operands)
        return {size for each in self.operands if isinstance(each, Formula) for size in each.sizes}

    @property
    def steps(self) -> int:
        return 1 + sum(each.steps for each in self.operands if isinstance(each, Formula))

    def at(self, sizes: Mapping[float, torch.Tensor]) -> Any:
        if not self.function:
            return sizes[self.operands[0]].clone()  # The function that gets it may work in place.
        operands = (each.at(sizes) if isinstance(each, Formula) else each for each in self.operands)
        return self.function(*operands, **self.settings or {})


def applied(function: Callable[..., Any], operands: tuple[Any, ...], settings: Mapping[str, Any]) -> Formula | None:
    """The formula for a call, unless a loop has made it too long to keep."""
    formula = Formula(operands, function, settings)
    return formula if formula.steps <= _MOST_STEPS else None


def nearest_turn(condition: Formula, answer: bool, own: int, growing: Collection[float]) -> int | None:
    """The size nearest to an input's `own` with the other answer, if those in `growing` keep in proportion to it."""
    large = torch.logspace(_EXACT_POWER, _LARGEST_POWER, 1024, base=2).round()
    tried = torch.cat([torch.arange(1, 2**_EXACT_POWER), large.long()])

    def scaled(size: float) -> torch.Tensor:
        values = size * (tried if size in growing else torch.full_like(tried, own)).double() / own
        return values.round().long().clamp(min=min(int(size), 1)) if isinstance(size, int) else values

    try:
        turned = tried[condition.at({size: scaled(size) for size in condition.sizes}).bool() != answer]
    except (RuntimeError, IndexError, TypeError):  # It is no arithmetic, or it divides by zero at some size.
        return own + 1
    return int(turned[(turned - own).abs().argmin()]) if turned.numel() else None
