"""The sizes to try for a model's free dimensions, where the caller gave no profile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from modelkiln.conversion.core.tensors import BATCH, Shapes

SHAPE_VALUE = "(the values of shape inputs)"  # It is sized like a symbol.

_BATCHES = {"min": 1, "opt": 4, "max": 8}
# The first that the model takes is used.
_SIDES = {"min": (32, 64, 128), "opt": (224, 256, 128), "max": (512, 256)}
_LENGTHS = {"min": (1, 8), "opt": (128, 64, 32), "max": (512, 256, 128, 64)}

Symbols = dict[str, int]


@dataclass(frozen=True)
class UsualSizes:
    """What is known about one model's free axes, from which sizes for a profile are guessed."""

    shapes: Shapes
    batches: set[str]  # The symbols that count examples.
    is_area: bool
    own: Symbols  # The sizes of the samples, or else of the upload.
    seen: Sequence[Symbols]  # The sizes that validation found to work.

    def guesses(self, point: str) -> Iterator[Symbols]:
        """Sizes for every symbol at a profile's min, opt or max, the likeliest first."""
        symbols = {size for shape in self.shapes.values() for size in shape if isinstance(size, str)}
        usual = [dict.fromkeys({*symbols, SHAPE_VALUE}, size) for size in (_SIDES if self.is_area else _LENGTHS)[point]]
        if point == "opt":
            usual.insert(0, usual[0] | {symbol: size for symbol, size in self.own.items() if symbol != BATCH})
        # Another first axis may be the batch under a second name, as a mask's often is. The model then runs only
        # when the two are equal. Either way it starts at 1.
        inner = {size for shape in self.shapes.values() for size in shape[1:]}
        readings = [self.batches, self.batches | (symbols - inner)]
        for batches in reversed(readings) if point == "min" else readings:
            for sizes in usual:
                yield sizes | dict.fromkeys(batches, _BATCHES[point])
        others = symbols - self.batches
        for sizes in sorted(self.seen, key=lambda seen: sum(seen[at] for at in others), reverse=point != "min"):
            for batches in (*readings, set[str]()):
                yield usual[-1] | sizes | dict.fromkeys(batches, _BATCHES[point])


def has_an_area(shapes: Shapes) -> bool:
    """Whether an input has two free sizes behind its first axis, as a batch of pictures has."""
    return any(len({size for size in shape[1:] if isinstance(size, str)} - {BATCH}) > 1 for shape in shapes.values())
