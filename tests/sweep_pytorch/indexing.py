"""Shapes, gathering, scattering, and writing in place."""

from functools import partial

import torch
from torch.nn import functional

from tests.sweep_pytorch.case import case, edgy, real, whole

X = edgy(-3, 6, 4)
MILD = real(-3, 6, 4)
SEQUENCE = real(-3, -7, 4)
PLACES = whole(-3, 6, 4, within=(0, 3))


def shapes():
    yield case("flatten", lambda x: x.flatten(1), SEQUENCE)
    yield case("unflatten", lambda x: x.unflatten(2, (2, -1)), SEQUENCE)
    yield case("movedim", lambda x: x.movedim(1, -1), SEQUENCE)
    yield case("squeeze-of-a-longer-axis", lambda x: x[:, :, :1].squeeze(2).squeeze(1), X)
    yield case("expand", lambda x: x[:, :1].expand(-1, 3, -1), SEQUENCE)
    yield case("repeat", lambda x: x.repeat(1, 2, 3), SEQUENCE)
    yield case("repeat_interleave", lambda x: x.repeat_interleave(2, 1), SEQUENCE)
    yield case("stack", lambda x: torch.stack([x, -x], -1), SEQUENCE)
    yield case("cat-of-two-types", lambda x, y: torch.cat([x, y], 1), X, PLACES)
    yield case("chunk-uneven", lambda x: x.chunk(4, 1), X)
    yield case("split-uneven", lambda x: x.split(4, 1), X)
    yield case("tensor_split", lambda x: x.tensor_split(4, 1), X)
    yield case("unbind", lambda x: x.unbind(2), X)
    yield case("flip", lambda x: x.flip(1, 2), SEQUENCE)
    for shift in (2, -3, 9):
        yield case(f"roll-{shift}", lambda x, by=shift: x.roll(by, 1), SEQUENCE)
    yield case("roll-of-all", lambda x: x.roll(5), real(3, 4))
    yield case("slice-with-step", lambda x: x[:, 1::3], SEQUENCE)
    yield case("slice-beyond-the-end", lambda x: x[:, -9:100], X)
    yield case("slice-of-nothing", lambda x: torch.cat([x[:, 6:], x], 1), X)
    yield case("narrow-from-the-end", lambda x: x.narrow(1, -2, 2), X)
    yield case("tril", lambda x: x.tril(-1), SEQUENCE)
    yield case("diagonal", lambda x: x.diagonal(1, 1, 2), X)
    yield case("diag_embed", torch.diag_embed, X)
    yield case("arange-of-a-size", lambda x: x + torch.arange(x.shape[1])[:, None], SEQUENCE)
    yield case("linspace", lambda x: x * torch.linspace(-1, 1, 4), X)


def gathering():
    yield case("gather", lambda x, at: x.gather(2, at), X, PLACES)
    yield case("take_along_dim", lambda x, at: x.take_along_dim(at, 1), X, PLACES)
    yield case("index-negative", lambda x: x[:, [-1, 0, 0]], X)
    yield case("index-by-two", lambda x: x[:, [0, 5], [1, -1]], X)
    yield case("index-by-row", lambda x: x[torch.arange(x.shape[0]), x[..., 0].argmax(1)], MILD)
    yield case("index-by-mask", lambda x: x[x > 2.5], real(3, 4))
    yield case("nonzero", torch.nonzero, real(3, 4))
    yield case("one_hot", partial(functional.one_hot, num_classes=4), PLACES)
    yield case("masked_fill", lambda x: x.masked_fill(x == -999, 0), X)
    for right in (False, True):
        yield case(f"bucketize-{right}", lambda x, r=right: torch.bucketize(x, torch.tensor([-1, 0, 2.5]), right=r), X)
    yield case("isin", lambda x: torch.isin(x, torch.tensor([1, 3])), PLACES)


def scattering():
    yield case("scatter-value", lambda x, at: x.scatter(2, at, 7.0), X, PLACES)
    yield case("scatter_add", lambda x, at: x.scatter_add(2, at, x), MILD, PLACES)
    for how in ("sum", "prod", "mean", "amax"):
        for own in (True, False):
            name = f"scatter_reduce-{how}{'-without-self' * (not own)}"
            yield case(
                name, lambda x, at, h=how, o=own: x.scatter_reduce(2, at, x + 1, h, include_self=o), MILD, PLACES
            )
    twice = torch.tensor([0, 2, 2])
    yield case("index_add-repeated", lambda x: x.index_add(1, twice, x[:, :3]), MILD)
    yield case("index_add-alpha", lambda x: x.index_add(1, twice[:2], x[:, :2], alpha=2), MILD)
    yield case("index_fill", lambda x: x.index_fill(1, twice, -1.0), X)
    yield case("index_put-accumulate", lambda x: x.index_put((twice,), x, accumulate=True), real(3, 4))
    yield case("masked_scatter", lambda x: x.masked_scatter(x > 0, -x), real(3, 4))


def _writing(write):
    def function(x):
        y = x * 2
        write(y, x)
        return y + 1

    return function


def _reading_an_earlier_view(x):
    y = x * 2
    flat = y.flatten(1)
    y.clamp_(min=-1000)
    return flat + 1


def _adding_to_a_slice(y, x):
    y[..., :2] += x[..., 2:]


def writes():
    for name, write in {
        "slice": lambda y, x: y.__setitem__((slice(None), slice(1, 3)), x[:, :2]),
        "column": lambda y, x: y.__setitem__((..., 0), 0),
        "mask": lambda y, x: y.__setitem__(x == -999, 0),
        "mask-of-a-slice": lambda y, x: y[:, 0].__setitem__(x[:, 0] == -999, 0),
        "sum-to-a-slice": _adding_to_a_slice,
        "whole": lambda y, x: y.masked_fill_(x == -999, 0),
        "through-view": lambda y, x: y.view(-1, 24).masked_fill_(x.view(-1, 24) == -999, 0),
        "through-flatten": lambda y, x: y.flatten(1).__setitem__(x.flatten(1) == -999, 0),
        "through-transpose": lambda y, x: y.transpose(1, 2).clamp_(min=-1000),
        "through-select": lambda y, x: y[:, 0].clamp_(min=-1000),
        "through-chunk": lambda y, x: y.chunk(2, 1)[1].clamp_(min=-1000),
        "through-detach": lambda y, x: y.detach().clamp_(min=-1000),
        "through-dropout": lambda y, x: functional.dropout(y, training=False).clamp_(min=-1000),
        "through-diagonal": lambda y, x: y.diagonal(0, 1, 2).zero_(),
        "to-a-copy": lambda y, x: y.transpose(1, 2).reshape(-1, 24).clamp_(min=-1000),
    }.items():
        yield case(f"write-{name}", _writing(write), X)
    yield case("write-before-an-earlier-view-is-read", _reading_an_earlier_view, X)
    yield case("write-to-the-input", lambda x: x.mul_(2).add_(1) * x, X)
    yield case("write-through-the-input", lambda x: x[:, 0].clamp_(min=-500).sum() * 0 + x, real(3, 4))


CASES = [*shapes(), *gathering(), *scattering(), *writes()]
