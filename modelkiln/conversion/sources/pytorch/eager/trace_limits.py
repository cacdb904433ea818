"""Work out which inputs a trace may be wrong for, from the values that the code took into Python."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.conversion.sources.pytorch.eager.python_reads import PythonRead

_LARGEST_TRIED = 4096
_LARGEST_LIKELY = 2**20  # A larger constant guards against overflow.
_MOST_SIZES = 6


@dataclass(frozen=True)
class TraceLimits:
    """The places at which a trace holds a constant that other inputs would change."""

    on_values: list[str]  # The code reads the values of the inputs here.
    on_sizes: list[str]  # It computes in Python with a free size.
    branches: dict[int, str]  # It compares a free size, and the answer changes near this size of an input.
    on_shapes: list[str]  # It branches on any size, free or not.

    @property
    def sizes_to_try(self) -> list[int]:
        return [size for size in self.branches if size <= _LARGEST_TRIED][:_MOST_SIZES]

    def about_values(self) -> Iterator[Edit]:
        if self.on_values:
            summary = (
                f"The code takes values of its inputs into Python ({listed(self.on_values, 4)}), and the result holds "
                "only what it did for one example. Write that with tensor operations, such as torch.where."
            )
            yield Edit.assumed("branch_removed", summary, "A trace records operators, and not Python.", self.on_values)

    def about_sizes(self) -> Iterator[Edit]:
        if self.on_sizes:
            summary = (
                f"The code takes a free size into Python ({listed(self.on_sizes, 4)}), and the result holds the number "
                "from one example. It may be wrong at sizes that no trial had. Fix the sizes in `inputs`."
            )
            yield Edit.assumed("resized", summary, "A trace records operators, and not Python.", self.on_sizes)

    def about_branches(self) -> Iterator[Edit]:
        if self.on_shapes:
            summary = f"The result holds one side of each branch on a size: {listed(self.on_shapes, 4)}."
            yield Edit.checked(
                "branch_removed", summary, "The original takes either, at the trials' sizes.", self.on_shapes
            )
        if untried := {place: size for size, place in self.branches.items() if size not in self.sizes_to_try}:
            summary = (
                f"The code takes another branch from a size of about {min(untried.values())} ({listed(untried, 4)}), "
                "which no trial has. Keep to smaller sizes, or fix them in `inputs`."
            )
            yield Edit.assumed("branch_removed", summary, "The result holds one side of each branch.", untried)


def trace_limits(
    reads: Sequence[PythonRead], free_sizes: Collection[int], at_other_sizes: Callable[[], Sequence[PythonRead]]
) -> TraceLimits:
    """`free_sizes` are the example's. A second trace tells free sizes from fixed ones, so it is made only if needed."""
    doubtful = [read for read in reads if not read.origin.is_data and (not read.is_branch or _is_a_threshold(read))]
    if doubtful and free_sizes:
        others = defaultdict(set)
        for read in at_other_sizes():
            others[read.place].add(read.origin.sizes)
        doubtful = [read for read in doubtful if read.origin.sizes not in others[read.place]]
    doubtful = doubtful if free_sizes else []
    branches = {size: read.place for read in doubtful if read.is_branch for size in _turning_sizes(read, free_sizes)}
    return TraceLimits(
        list(dict.fromkeys(read.place for read in reads if read.origin.is_data)),
        list(dict.fromkeys(read.place for read in doubtful if not read.is_branch)),
        {size: branches[size] for size in sorted(branches) if 1 < size <= _LARGEST_LIKELY},
        list(dict.fromkeys(read.place for read in reads if free_sizes and read.is_branch and not read.origin.is_data)),
    )


def _is_a_threshold(read: PythonRead) -> bool:
    """Every check has sizes of 1, and sizes with each remainder. One that equals the constant differs in any other."""
    size, constant = read.origin.compared or (0, 0)
    return constant > 1 and size > 0 and size != constant


def _turning_sizes(read: PythonRead, free_sizes: Collection[int]) -> list[int]:
    """Where the comparison would turn, if the size in it grows in proportion to one of the input's."""
    assert read.origin.compared
    size, constant = read.origin.compared
    own = [each for each in free_sizes if each in read.origin.sizes] or [max(free_sizes)]
    return [round(constant * each / size) for each in own]


def differing_branches(reads: Sequence[PythonRead], others: Sequence[PythonRead]) -> list[str]:
    """The places at which two calls have taken different branches, so that no one recording serves both."""
    one, other = ({(read.place, read.answer) for read in each if read.is_branch} for each in (reads, others))
    return sorted({place for place, _ in one ^ other})
