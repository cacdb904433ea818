"""Work out the shape and the first value of each tensor of state, from what calls leave in it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.conversion.core.state import State, state_names
from modelkiln.conversion.core.tensors import BATCH
from modelkiln.conversion.sources.pytorch.memory import Contents, mapped, parts
from modelkiln.conversion.sources.pytorch.program import dtype_name
from modelkiln.conversion.sources.pytorch.state import refusals
from modelkiln.conversion.sources.pytorch.state.histories import Histories
from modelkiln.conversion.sources.pytorch.state.pieces import Piece, Size, possible_pieces

_MOST_CHOICES = 64


@dataclass(frozen=True)
class Layout:
    """The pieces of a model's state. `forms` has its attributes after a few calls on the examples."""

    forms: Contents
    pieces: Sequence[Piece]
    batch: int | None  # That of the examples.

    def initial_for(self, batch: int | None) -> Contents:
        rest = (piece.initial_for(batch) for piece in self.pieces)
        return {
            name: mapped(form, lambda part: next(rest) if isinstance(part, torch.Tensor) else next(rest).item())
            for name, form in self.forms.items()
        }

    def states(self, taken: Sequence[str]) -> list[State]:
        """The pieces as the signature has them, under names that are not `taken`."""
        states, places = [], (piece.place.removeprefix("the ") for piece in self.pieces)
        for piece, names in zip(self.pieces, state_names(places, taken), strict=True):
            stem = names[0].replace(".", "_")
            shape = [f"{stem}_dim{axis}" if size is None else size for axis, size in enumerate(piece.shape)]
            rows = next((shape.index(size) for size in (BATCH, self.batch) if size in shape), 0)
            states.append(State(*names, piece.initial.numpy().copy(), shape, rows))
        return states

    def edits(self) -> Iterator[Edit]:
        if changed := [piece for piece in self.pieces if not piece.is_as_saved]:
            starts = (f"{each.place} as {dtype_name(each.initial.dtype)} {[*each.initial.shape]}" for each in changed)
            summary = f"The state starts in the form that calls leave it in, and not as it was saved: {listed(starts)}."
            evidence = "The model gives the same results from either form."
            yield Edit.checked("state", summary, evidence, [piece.place for piece in changed])
        pairs = zip(self.pieces, parts(list(self.forms.values())), strict=True)
        if floats := [piece.place for piece, part in pairs if isinstance(part, float)]:
            summary = (
                f"PyTorch keeps the number {listed(floats)} in float64 and the result in float32, so over many calls "
                "they may drift apart. If it measures time, count the calls in an integer and multiply."
            )
            yield Edit.assumed("state", summary, "The exporter computes Python's floats in float32.", floats)


def piece_tensors(contents: Mapping[str, Any]) -> list[torch.Tensor]:
    """A tensor for each piece of these attributes."""
    return [torch.as_tensor(part) for part in parts(list(contents.values()))]


def find_layout(saved: Mapping[str, Any], histories: Histories) -> Layout:
    """A first value that is given another form must be shown by a run to give the same results."""
    forms = histories.all[0].contents[-1]
    choices = [choice for name, form in forms.items() for choice in _choices(name, saved[name], form, histories)]
    for pieces in _combinations(choices):
        layout = Layout(forms, pieces, histories.batch)
        is_certain = all(piece.is_as_saved and BATCH not in piece.shape for piece in pieces)
        if is_certain or histories.are_repeated_from(layout.initial_for):
            return layout
    changed = [own[0].attribute for own in choices if not any(piece.is_as_saved for piece in own)]
    raise refusals.other_first_value(changed or forms)


def _combinations(choices: Sequence[Sequence[Piece]]) -> Iterator[Sequence[Piece]]:
    """The first choice for every piece, then mixtures, then the last choice for every piece."""
    yield from itertools.islice(itertools.product(*choices), _MOST_CHOICES)
    yield [own[-1] for own in choices]


def _choices(name: str, saved: Any, form: Any, histories: Histories) -> Iterator[list[Piece]]:
    """For each part of an attribute, the pieces that it may become."""
    seen = [(history.batch, contents[name]) for history in histories.all for contents in history.contents]
    saved, places = mapped(form, lambda _: None) if saved is None else saved, _places(name, form)
    for _, content in seen:
        refusals.refuse_other_types(name, content)
        if any(part is None for part in parts(content)):
            raise refusals.may_be_none(name)
    if any(_places(name, content) != places for content in (saved, *(content for _, content in seen))):
        raise refusals.growing_list(name)
    for at, (place, first) in enumerate(zip(places, parts(saved), strict=True)):
        later = [(batch, torch.as_tensor(parts(content)[at])) for batch, content in seen]
        if len({(tensor.dim(), tensor.dtype) for _, tensor in later}) > 1:
            raise refusals.varying_kind(name)
        example = later[0][1]
        sizes = ([(batch, tensor.shape[axis]) for batch, tensor in later] for axis in range(example.dim()))
        piece = Piece(name, place, [_size(each, histories) for each in sizes], example)
        if not (own := possible_pieces(piece, None if first is None else torch.as_tensor(first), histories.batch)):
            raise refusals.other_first_value([name])
        yield own


def _places(name: str, content: Any) -> list[str]:
    if not isinstance(content, list | tuple):
        return [name]
    return [place for at, inner in enumerate(content) for place in _places(f"{name}.{at}", inner)]


def _size(seen: Sequence[tuple[int | None, int]], histories: Histories) -> Size:
    """`seen` has the batch and the axis's size after each call."""
    if histories.has_free_batch and all(batch == size for batch, size in seen):
        return BATCH
    sizes = {size for _, size in seen}
    return sizes.pop() or None if len(sizes) == 1 else None  # What stays empty here is filled on other inputs.
