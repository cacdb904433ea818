"""Work out which inputs a trace may be wrong for, from the values that the code took into Python."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.conversion.sources.pytorch.eager.python_reads import PythonRead
from modelkiln.conversion.sources.pytorch.eager.size_formulas import nearest_turn

_LARGEST_TRIED = 4096
_MOST_SIZES = 6
_ONLY_OPERATORS = "A trace records operators, and not Python."


@dataclass(frozen=True)
class TraceLimits:
    """The places at which a trace holds a constant that other inputs would change."""

    on_values: list[str]  # The code reads the values of the inputs here.
    on_sizes: list[str]  # It computes in Python with a free size.
    branches: dict[int, str]  # It compares a free size, and the answer changes near this size of an input.
    on_shapes: list[str]  # It branches on any size, free or not.
    on_errors: list[str]  # It would catch an error of an operator, and go on.
    on_keys: list[str]  # It looks a free size up, or puts it in a text. torch.export does not notice that either.

    @property
    def sizes_to_try(self) -> list[int]:
        return [size for size in self.branches if size <= _LARGEST_TRIED][:_MOST_SIZES]

    def about_values(self) -> Iterator[Edit]:
        if self.on_values:
            summary = (
                f"The code takes values of its inputs into Python ({listed(self.on_values, 4)}), and the result holds "
                "only what it did for one example. Write that with tensor operations, such as torch.where."
            )
            yield Edit.assumed("branch_removed", summary, _ONLY_OPERATORS, self.on_values)

    def about_errors(self) -> Iterator[Edit]:
        if self.on_errors:
            summary = (
                f"The code catches errors ({listed(self.on_errors, 4)}), and the result holds only what it did for one "
                "example. On inputs for which that `try` ends otherwise, the result may fail or differ."
            )
            yield Edit.assumed("branch_removed", summary, _ONLY_OPERATORS, self.on_errors)

    def about_keys(self) -> Iterator[Edit]:
        if self.on_keys:
            summary = (
                f"The code uses a free size as a key or a name ({listed(self.on_keys, 4)}), which the result cannot "
                "follow. Unless that is only for a cache or a message, fix the sizes in `inputs`."
            )
            yield Edit.assumed("resized", summary, _ONLY_OPERATORS, self.on_keys)

    def about_sizes(self) -> Iterator[Edit]:
        if self.on_sizes:
            summary = (
                f"The code takes a free size into Python ({listed(self.on_sizes, 4)}), and the result holds the number "
                "from one example. It may be wrong at sizes that no trial had. Fix the sizes in `inputs`."
            )
            yield Edit.assumed("resized", summary, _ONLY_OPERATORS, self.on_sizes)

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
    of_sizes = [read for read in reads if free_sizes and not (read.origin.is_data or read.use == "error")]
    distinct = {(read.place, read.answer, read.origin.sizes, _sizes_in(read)): read for read in of_sizes}.values()
    doubtful = [read for read in distinct if not read.is_branch or _may_turn(read)]
    others = defaultdict[str, list[PythonRead]](list)
    for read in at_other_sizes() if doubtful else ():
        others[read.place].append(read)
    doubtful = [read for read in doubtful if all(read.origin.sizes != each.origin.sizes for each in others[read.place])]
    branches = {size: read.place for read in doubtful for size in _turning_sizes(read, others[read.place], free_sizes)}
    return TraceLimits(
        _places(read for read in reads if read.origin.is_data),
        _places(read for read in doubtful if read.use == "value" and not read.is_branch),
        {size: branches[size] for size in sorted(branches)},
        _places(read for read in of_sizes if read.is_branch),
        _places(read for read in reads if read.use == "error"),
        _places(read for read in doubtful if read.use == "key"),
    )


def _places(reads: Iterable[PythonRead]) -> list[str]:
    return list(dict.fromkeys(read.place for read in reads))


def _sizes_in(read: PythonRead) -> frozenset[float]:
    return frozenset(read.origin.formula.sizes if read.origin.formula else ())


def _turn(read: PythonRead, own: int, growing: Collection[float]) -> int | None:
    """The size of an input at which a branch goes the other way. Every check has sizes of 1 already."""
    if read.answer is None or not read.origin.formula:
        return None
    size = nearest_turn(read.origin.formula, read.answer, own, growing)
    return size if size != 1 else None


def _may_turn(read: PythonRead) -> bool:
    return any(_turn(read, max(round(size), 1), [size]) for size in _sizes_in(read))


def _turning_sizes(read: PythonRead, others: Sequence[PythonRead], free_sizes: Collection[int]) -> list[int]:
    """For each free size that a branch reads, where it turns. A size that follows from one grows in proportion."""
    fixed = {size for each in others for size in _sizes_in(each)}
    derived = _sizes_in(read) - fixed - set(free_sizes)
    own = [each for each in free_sizes if each in read.origin.sizes] or [max(free_sizes)]
    return list(filter(None, (_turn(read, each, {each, *derived}) for each in own)))


def differing_branches(reads: Sequence[PythonRead], others: Sequence[PythonRead]) -> list[str]:
    """The places at which two calls have taken different branches, so that no one recording serves both."""
    one, other = ({(read.place, read.answer) for read in each if read.is_branch} for each in (reads, others))
    return sorted({place for place, _ in one ^ other})
