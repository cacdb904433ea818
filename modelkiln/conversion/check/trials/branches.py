"""Make the trials at and past the sizes at which a model's code takes a branch that its export lacks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.size_branch import SizeBranch
from modelkiln.conversion.core.tensors import BATCH
from modelkiln.conversion.core.trial import Trial

_MOST_ELEMENTS = 2**22

_Sizes = dict[str, int]


class _Around(NamedTuple):
    exact: _Sizes
    past: _Sizes
    multiple: _Sizes  # A model that takes only some sizes, as a U-Net does, mostly takes multiples of one that it took.


@dataclass(frozen=True)
class BranchTrials:
    """The trials for some branches. `accepted` has the sizes of a trial that the original took."""

    branches: Sequence[SizeBranch]
    shapes: InputShapes
    accepted: _Sizes

    def made_with(self, make: Callable[[_Sizes], list[Trial]]) -> Iterator[Trial]:
        """`make` gives no trial at sizes that the original refuses."""
        tried: list[_Sizes] = []
        taken: list[_Sizes] = []
        for around in self._choices():
            for sizes in around:
                if sizes in tried or not self._fits(sizes) or (sizes is around.multiple and around.past in taken):
                    continue
                tried.append(sizes)
                if trials := make(sizes):
                    taken.append(sizes)
                    yield from trials

    def warnings(self) -> list[str]:
        return [
            f"The code takes another branch from a size of about {branch.size} ({branch.place}), and such an input "
            "is too large for validation to try. Keep to smaller sizes, or fix them in `inputs`."
            for branch in self.branches
            if not self._fits(self._around(branch.grown, branch.held).past)
        ]

    def _choices(self) -> Iterator[_Around]:
        """Each axis is also tried alone, since a size inside the model does not show which axis it follows."""
        for branch in self.branches:
            yield self._around(branch.grown, branch.held)
            yield from (self._around({symbol: branch.size}, {}) for symbol in self.shapes.axes)

    def _around(self, grown: Mapping[str, int], held: Mapping[str, int]) -> _Around:
        axes, single = self.shapes.axes, {BATCH: 1} if self.shapes.batched and not self.shapes.own_batch else {}
        rest = single | {symbol: size for symbol, size in held.items() if symbol in axes}
        exact = {symbol: size for symbol, size in grown.items() if symbol in axes}
        return _Around(
            rest | exact,
            rest | {symbol: size + 1 + size // 8 for symbol, size in exact.items()},
            rest | {symbol: size + -size % self.accepted[symbol] for symbol, size in exact.items()},
        )

    def _fits(self, sizes: _Sizes) -> bool:
        return self.shapes.elements_at(self.accepted | sizes) <= _MOST_ELEMENTS
