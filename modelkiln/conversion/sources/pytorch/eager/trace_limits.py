"""Work out which inputs a trace may be wrong for, from the values that the code took into Python."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.conversion.core.size_branch import SizeBranch
from modelkiln.conversion.core.tensors import BATCH
from modelkiln.conversion.sources.pytorch.eager.python_reads import PythonRead
from modelkiln.conversion.sources.pytorch.eager.size_formulas import nearest_turn

_LARGEST_TRIED = 4096
_MOST_SIZES = 6
_ONLY_OPERATORS = "A trace records tensor operators, and not the Python code around them."


@dataclass(frozen=True)
class Turn:
    """The change of a condition's answer when a free size goes from `own`, as in the example, to `size`."""

    place: str
    own: int
    size: int
    reads: frozenset[int]  # The example's free sizes that the condition reads.
    reads_derived_sizes: bool  # Of inner tensors. They are taken to change in proportion, whichever axis they follow.

    def for_inputs(self, example: Mapping[str, int]) -> SizeBranch:
        """`example` has the size of each free axis."""

        def grows(symbol: str, size: int) -> bool:
            return size == self.own or (self.reads_derived_sizes and symbol != BATCH and size not in self.reads)

        grown = {
            symbol: max(round(size * self.size / self.own), 1)
            for symbol, size in example.items()
            if grows(symbol, size)
        }
        held = {symbol: size for symbol, size in example.items() if size in self.reads and symbol not in grown}
        return SizeBranch(self.place, self.size, grown, held)


@dataclass(frozen=True)
class TraceLimits:
    """The places at which a trace holds a constant that other inputs would change."""

    on_values: list[str]  # The code reads the values of the inputs here.
    on_sizes: list[str]  # It computes in Python with a free size.
    turns: list[Turn]  # It compares a free size. They are in the order of their sizes.
    on_shapes: list[str]  # It branches on any size, free or not.
    on_errors: list[str]  # It would catch an error of an operator, and go on.
    on_keys: list[str]  # It looks a free size up, or puts it in a text. torch.export does not notice that either.

    @property
    def _sizes_to_try(self) -> list[int]:
        return sorted({turn.size for turn in self.turns if turn.size <= _LARGEST_TRIED})[:_MOST_SIZES]

    def to_try(self, example: Mapping[str, int]) -> list[SizeBranch]:
        """The branches for validation to try. `about_branches` warns of the others."""
        return [turn.for_inputs(example) for turn in self.turns if turn.size in self._sizes_to_try]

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
                "example. On inputs for which that `try` ends differently, the result may fail or differ."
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
                "from one example. It may be wrong at sizes that were not validated. Fix the sizes in `inputs`."
            )
            yield Edit.assumed("resized", summary, _ONLY_OPERATORS, self.on_sizes)

    def about_branches(self) -> Iterator[Edit]:
        if self.on_shapes:
            summary = (
                f"The model's code branches on a tensor's size ({listed(self.on_shapes, 4)}), and the export keeps "
                "one path. Validation tries the input sizes that were found to take another, or warns that it has not."
            )
            yield Edit.checked(
                "branch_removed",
                summary,
                "In each trial, the original takes the path that its sizes select.",
                self.on_shapes,
            )
        if untried := {turn.place: turn.size for turn in self.turns[::-1] if turn.size not in self._sizes_to_try}:
            summary = (
                f"The code takes another branch from a size of about {min(untried.values())} ({listed(untried, 4)}), "
                "which validation did not try. Keep to smaller sizes, or fix them in `inputs`."
            )
            yield Edit.assumed("branch_removed", summary, "The export keeps only one path of each branch.", untried)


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
    turns = dict.fromkeys(turn for read in doubtful for turn in _turns(read, others[read.place], free_sizes))
    return TraceLimits(
        _places(read for read in reads if read.origin.is_data),
        _places(read for read in doubtful if read.use == "value" and not read.is_branch),
        sorted(turns, key=lambda turn: turn.size),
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


def _turns(read: PythonRead, others: Sequence[PythonRead], free_sizes: Collection[int]) -> Iterator[Turn]:
    """For each free size that a branch reads, where it turns. A size that follows from one grows in proportion."""
    fixed = {size for each in others for size in _sizes_in(each)}
    derived = _sizes_in(read) - fixed - set(free_sizes)
    reads = read.origin.sizes.intersection(free_sizes)
    for own in sorted(reads) or [max(free_sizes)]:
        if size := _turn(read, own, {own, *derived}):
            yield Turn(read.place, own, size, reads, bool(derived))


def differing_branches(reads: Sequence[PythonRead], others: Sequence[PythonRead]) -> list[str]:
    """The places at which two calls have taken different branches, so that no one recording serves both."""
    one, other = ({(read.place, read.answer) for read in each if read.is_branch} for each in (reads, others))
    return sorted({place for place, _ in one ^ other})
