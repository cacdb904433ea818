"""The forms that one tensor of state may take as an input, which has one type and one rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from modelkiln.conversion.core.tensors import BATCH

Size = int | str | None  # A number, BATCH, or None for a size that differs between calls.


@dataclass(frozen=True)
class Piece:
    """One tensor or number of the state. `place` is its attribute, with its position if that is a tuple or a list."""

    attribute: str
    place: str
    shape: Sequence[Size]
    initial: torch.Tensor
    is_as_saved: bool = False  # Whether `initial` has the type and the shape that the model was saved with.

    def initial_for(self, batch: int | None) -> torch.Tensor:
        return self.initial.expand([batch or 1 if size == BATCH else -1 for size in self.shape]).clone()


def possible_pieces(later: Piece, saved: torch.Tensor | None, batch: int | None) -> list[Piece]:
    """The best first. `later` is the piece as calls leave it, and `batch` is that of those calls."""
    rank, dtype = len(later.shape), later.initial.dtype
    if saved is None or (saved.dim() != rank and not saved.numel()):
        starts = list(_in_place_of_nothing(later.shape, may_be_empty=saved is not None))
    elif saved.dim() <= rank or saved.numel() == 1:
        sizes = [*[1] * rank, *saved.shape][saved.dim() :]
        starts = list(_from_saved(later.shape, saved.reshape(sizes), batch, has_new_rank=saved.dim() != rank))
    else:
        starts = []
    own = None if saved is None else (saved.shape, saved.dtype)
    return [
        replace(later, shape=shape, initial=initial.to(dtype), is_as_saved=(initial.shape, dtype) == own)
        for shape, initial in starts
    ]


def _in_place_of_nothing(shape: Sequence[Size], *, may_be_empty: bool) -> Iterator[tuple[Sequence[Size], torch.Tensor]]:
    """Code that finds None or an empty tensor usually starts from zeros, or from a history without entries."""
    sizes = [1 if size == BATCH else int(size or 0) for size in shape]
    yield shape, torch.zeros(sizes)
    if None in shape:
        yield shape, torch.zeros([size or 1 for size in sizes])
    if may_be_empty and shape:
        yield [None] * len(shape), torch.zeros([0] * len(shape))


def _from_saved(
    shape: Sequence[Size], saved: torch.Tensor, batch: int | None, *, has_new_rank: bool
) -> Iterator[tuple[Sequence[Size], torch.Tensor]]:
    """First one row stands for all rows. Then every size that a call changes is free, and the value is as saved."""
    pairs = list(zip(shape, saved.shape, strict=True))
    broadcast = [
        size if size in (BATCH, own) or (own == 1 and (has_new_rank or size == batch)) else None for size, own in pairs
    ]
    if all(own for size, own in pairs if size == BATCH):
        first_row = saved[tuple(slice(1 if size == BATCH else None) for size in broadcast)]
        yield broadcast, first_row.expand([size if isinstance(size, int) else -1 for size in broadcast])
    if (free := [size if size == own else None for size, own in pairs]) != broadcast:
        yield free, saved
