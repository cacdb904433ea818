"""Recurrent layers on packed sequences, which torch.export cannot save."""

from functools import partial
from itertools import product

import numpy as np
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tests.sweep_pytorch.case import Input, in_each_form, real, whole

STEPS, IDS = real(-3, 6, 4), whole(-3, 6, within=(1, 8))
LENGTHS = whole(-3, within=(1, 6))
SORTED = Input((-3,), "int64", make=lambda random, shape: -np.sort(-random.integers(1, 7, shape)))
TRACED = [""]


class Packing(nn.Module):
    """It returns the padded outputs and their lengths."""

    def __init__(self, kind="LSTM", is_sorted=False, batch_first=True, total=None, padding=0.0, **settings):
        super().__init__()
        self.recurrent = getattr(nn, kind)(4, 3, **settings)
        self.is_sorted, self.batch_first, self.total, self.padding = is_sorted, batch_first, total, padding

    def packed(self, x, lengths):
        return pack_padded_sequence(x, lengths.cpu(), self.batch_first, self.is_sorted)

    def padded(self, sequence: PackedSequence):
        return pad_packed_sequence(sequence, self.batch_first, self.padding, self.total)

    def forward(self, x, lengths):
        return self.padded(self.recurrent(self.packed(x, lengths))[0])


class LastState(Packing):
    def forward(self, x, lengths):
        return self.recurrent(self.packed(x, lengths))[1]


class Both(Packing):
    def forward(self, x, lengths):
        outputs, state = self.recurrent(self.packed(x, lengths))
        return self.padded(outputs)[0], state


class FromState(Packing):
    def forward(self, x, lengths, state):
        outputs, last = self.recurrent(self.packed(x, lengths), state.transpose(0, 1))
        return self.padded(outputs)[0], last.transpose(0, 1)


class Stacked(Packing):
    """Two layers with work on the packed data between them."""

    def __init__(self, between):
        super().__init__()
        self.between, self.second = between, nn.GRU(3, 2, bidirectional=True)

    def forward(self, x, lengths):
        first = self.recurrent(self.packed(x, lengths))[0]
        changed = PackedSequence(
            self.between(first.data), first.batch_sizes, first.sorted_indices, first.unsorted_indices
        )
        return self.padded(self.second(changed)[0])[0]


class Tagger(Packing):
    """It packs the ids before it looks them up, and finds their lengths itself."""

    def __init__(self):
        super().__init__("GRU", total=6)
        self.words = nn.Embedding(9, 4)

    def forward(self, ids):
        packed = self.packed(ids, (ids > 2).sum(1).clamp(min=1))
        return self.padded(self.recurrent(packed._replace(data=self.words(packed.data)))[0])[0]


class SortingByHand(Packing):
    def forward(self, x, lengths):
        lengths, order = lengths.sort(descending=True)
        outputs = self.padded(self.recurrent(self.packed(x[order], lengths))[0])[0]
        return outputs[order.argsort()].max(1)[0]


class Strided(Packing):
    """As in speech recognition: time is the last axis, and a convolution halves it."""

    def __init__(self):
        super().__init__("GRU")
        self.convolution = nn.Conv1d(9, 4, 3, 2, 1)

    def forward(self, x, lengths):
        return super().forward(self.convolution(x).transpose(1, 2), (lengths + 1) // 2)


class OnlyPacking(Packing):
    def forward(self, x, lengths):
        packed = self.packed(x, lengths)
        return packed.data.sum(0), packed.batch_sizes, self.padded(packed)[0]


def layers():
    for kind, reader, is_deep in product(("LSTM", "GRU", "RNN"), (Packing, LastState, Both), (False, True)):
        make = partial(reader, kind, is_deep, num_layers=1 + is_deep, bidirectional=kind != "RNN" or is_deep)
        name = f"packed-{kind.lower()}-{reader.__name__}{'-deep-sorted' * is_deep}"
        forms = {"forms": TRACED} if reader is not Both else {}
        yield from in_each_form(name, make, STEPS, SORTED if is_deep else LENGTHS, **forms)
    yield from in_each_form("packed-projected", partial(Both, proj_size=2), STEPS, LENGTHS, forms=TRACED)
    yield from in_each_form("packed-relu", partial(Both, "RNN", nonlinearity="relu", bias=False), STEPS, LENGTHS)


def settings():
    yield from in_each_form("packed-total-length", partial(Packing, total=6, padding=-1.5), STEPS, LENGTHS)
    yield from in_each_form("packed-beyond-the-input", partial(Packing, total=9), STEPS, LENGTHS, forms=TRACED)
    yield from in_each_form("packed-free-length", Both, real(-3, -6, 4), LENGTHS)
    yield from in_each_form("packed-int32", Both, STEPS, whole(-3, within=(1, 6), dtype="int32"), forms=TRACED)
    for is_sorted in (False, True):
        lengths = Input((3,), "int64", make=(SORTED if is_sorted else LENGTHS).make, within=(1, 6))
        make = partial(Both, "GRU", is_sorted, batch_first=False)
        yield from in_each_form(f"packed-time-major{'-sorted' * is_sorted}", make, real(6, 3, 4), lengths)
    yield from in_each_form(
        "packed-from-state", partial(FromState, "GRU", num_layers=2), STEPS, LENGTHS, real(-3, 2, 3)
    )


def programs():
    yield from in_each_form("packed-dropout-between", lambda: Stacked(nn.Dropout()), STEPS, LENGTHS)
    yield from in_each_form("packed-linear-between", lambda: Stacked(nn.Linear(3, 3)), STEPS, LENGTHS)
    yield from in_each_form("packed-written-between", lambda: Stacked(nn.ReLU(True)), STEPS, LENGTHS, forms=TRACED)
    yield from in_each_form("packed-ids", Tagger, IDS, forms=TRACED)
    yield from in_each_form("packed-sorted-by-hand", partial(SortingByHand, is_sorted=True), STEPS, LENGTHS)
    yield from in_each_form("packed-strided", Strided, real(-3, 9, 6), LENGTHS, forms=TRACED)
    yield from in_each_form("packed-without-a-layer", OnlyPacking, STEPS, LENGTHS)
    yield from in_each_form(
        "packed-in-training",
        partial(Both, num_layers=2, dropout=0.5),
        STEPS,
        LENGTHS,
        forms=["", "-scripted"],
        is_training=True,
    )


CASES = [*layers(), *settings(), *programs()]
