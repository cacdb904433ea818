"""PyTorch models aimed at what a file leaves open: types, modes, baked sizes, arguments and results."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional

from tests.probes.probe import Upload, probe
from tests.probes.pytorch import calls_of, exported, normal, scripted, seeded, traced


class MaskedMean(nn.Module):
    def forward(self, x, padding):
        keep = (~padding).unsqueeze(-1).float()
        return (x * keep).sum(1) / keep.sum(1).clamp(min=1)


@probe
def script_inverts_a_mask(folder):
    """The guess of types: `~` runs on int64 too, and means something else there."""
    feeds = [(torch.randn(rows, 6, 4), torch.rand(rows, 6) > 0.5) for rows in (1, 3)]
    return scripted(folder, seeded(MaskedMean), feeds, "x[batch,6,4],padding[batch,6]")


class MaskedScores(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(50, 4)

    def forward(self, ids, seen):
        return self.items(ids).sum(-1).masked_fill(seen, -1e4).softmax(-1)


@probe
def script_needs_a_boolean(folder):
    """The guess of types: an input that runs as neither float32 nor int64."""
    feeds = [(torch.randint(50, (rows, 5)), torch.rand(rows, 5) > 0.5) for rows in (1, 3)]
    return scripted(folder, seeded(MaskedScores), feeds, "ids[batch,5],seen[batch,5]")


class HashedIds(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(97, 3)

    def forward(self, user):
        return self.table(user.long() % 97)


@probe
def script_casts_its_ids(folder):
    """The guess of types: ids that also run as float32, which cannot hold them."""
    return scripted(folder, seeded(HashedIds), [(torch.tensor([3, 2**33 + 5, 16777217]),)], "user[batch]")


class AuxiliaryScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        return self.fc(x) if self.training else self.fc(x).softmax(1)


class Standardising(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        if x.dim() == 1:
            x = x.unsqueeze(0)
        return self.inner(x / 4)


@probe(warned="self.training")
def script_around_a_training_trace(folder):
    """A script is taken to hold both modes, though a traced part of it holds one."""
    inner = seeded(AuxiliaryScale).train()
    torch.jit.script(Standardising(torch.jit.trace(inner, torch.randn(2, 4)))).save(folder / "model.pt")
    return Upload(folder, calls_of(Standardising(inner), normal((3, 4))), {"inputs": "x[batch,4]"})


class PerImage(nn.Module):
    def forward(self, images):
        return torch.stack([(image - image.mean()) / image.std() for image in images])


@probe(refused="batch size")
def trace_loops_over_the_batch(folder):
    """A trace that unrolled a loop over its two rows."""
    return traced(folder, seeded(PerImage), normal((2, 3, 4, 4), (5, 3, 4, 4), (1, 3, 4, 4)), dynamic_batch=True)


class BatchCentred(nn.Module):
    def forward(self, x):
        return x - x.sum(0) / len(x)


@probe(refused="batch size")
def trace_divides_by_its_length(folder):
    """A trace that runs at any batch size, with the traced one as a constant."""
    return traced(folder, seeded(BatchCentred), normal((4, 3), (7, 3)), dynamic_batch=True)


@probe(refused="batch size")
def export_divides_by_its_length(folder):
    """The same as a .pt2 with fixed sizes."""
    return exported(folder, seeded(BatchCentred), normal((4, 3), (7, 3)), dynamic_batch=True)


class LastToken(nn.Module):
    def forward(self, states, lengths):
        return states[torch.arange(len(states)), lengths - 1]


@probe(refused="batch size")
def trace_indexes_its_one_row(folder):
    """A trace at batch 1, whose arange(1) broadcasts at any batch size and reads the first row."""
    feeds = [(torch.randn(rows, 5, 3), torch.randint(1, 6, (rows,))) for rows in (1, 4)]
    return traced(folder, seeded(LastToken), feeds, dynamic_batch=True)


class SqueezedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 3), nn.Linear(4, 2)

    def forward(self, x):
        return self.fc(functional.adaptive_avg_pool2d(self.conv(x), 1).squeeze()).softmax(-1)


@probe(refused="batch size")
def trace_squeezes_everything(folder):
    """squeeze() without an axis, which takes the batch too when that is 1."""
    return traced(folder, seeded(SqueezedHead), normal((2, 3, 6, 6), (5, 3, 6, 6), (1, 3, 6, 6)), dynamic_batch=True)


class LongOrShort(nn.Module):
    def forward(self, x):
        return x.mean(1) if x.shape[1] > 16 else x.amax(1)


@probe(warned="17")
def export_holds_for_long_inputs(folder):
    """A .pt2 whose free size has a lower bound, because of a branch that it does not hold."""
    return exported(folder, seeded(LongOrShort), normal((2, 40, 3), (2, 8, 3)), [{0: Dim.AUTO, 1: Dim.AUTO}])


class PadToEven(nn.Module):
    def forward(self, x):
        if x.shape[-1] % 2:
            x = functional.pad(x, (0, 1))
        return functional.avg_pool1d(x, 2)


@probe(warned="% 2")
def export_holds_for_even_sizes(folder):
    """A .pt2 whose guard on a size is no range."""
    return exported(folder, seeded(PadToEven), normal((2, 3, 10), (2, 3, 7)), [{0: Dim.AUTO, 2: Dim.AUTO}])


class Towers(nn.Module):
    def forward(self, x, *, shift, gain):
        return {"z": x * gain + shift, "a": x - shift}


@probe
def export_takes_keywords(folder):
    """Keyword arguments of one shape, given in another order than they are declared."""
    x, shift, gain = torch.randn(3, 2, 4)
    torch.export.save(torch.export.export(Towers(), (x,), {"gain": gain, "shift": shift}), folder / "model.pt2")
    return Upload(folder, [({"x": x, "shift": shift, "gain": gain}, Towers()(x, shift=shift, gain=gain))])


class Heads(nn.Module):
    def forward(self, x) -> dict[str, Tensor]:
        heads = {"size": x.exp()}
        heads["offset"] = x.tanh()
        heads["size"] = heads["size"] + 1
        return heads


@probe
def script_fills_a_dictionary(folder):
    """A dictionary that is filled after it is made."""
    return scripted(folder, seeded(Heads), normal((3, 4)), "x[batch,4]")


class Pyramid(nn.Module):
    def forward(self, x) -> list[Tensor]:
        levels = []
        for _ in range(3):
            x = functional.max_pool2d(x, 2)
            levels.append(x)
        return levels


@probe
def script_returns_a_list(folder):
    """A list of feature maps."""
    return scripted(folder, seeded(Pyramid), normal((2, 3, 16, 16)), "x[batch,3,16,16]")


class Prediction(NamedTuple):
    score: Tensor
    extra: Tensor | None
    same: Tensor
    count: int


class Predicting(nn.Module):
    def forward(self, x):
        score = x.sigmoid()
        return Prediction(score, None, score, x.size(0))


@probe
def script_returns_odd_fields(folder):
    """A named tuple with None, a repeated tensor and a number."""
    return scripted(folder, seeded(Predicting), normal((3, 4), (1, 4)), "x[batch,4]")


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True)

    def forward(self, x, state):
        return self.lstm(x, state)


def _with_state(rows):
    return torch.randn(rows, 5, 3), (torch.randn(1, rows, 4), torch.randn(1, rows, 4))


@probe
def trace_takes_a_tuple(folder):
    """An LSTM's state as a tuple, with its batch on the second axis."""
    return traced(folder, seeded(Cell), [_with_state(2), _with_state(3)])


@probe
def export_takes_a_tuple(folder):
    """The same as a .pt2 at batch 1, where the layers and the batch look alike."""
    return exported(folder, seeded(Cell), [_with_state(1), _with_state(3)])


def _impute(_module: nn.Module, given: tuple[Tensor]) -> tuple[Tensor]:
    return (given[0].masked_fill(given[0] == -9999, 0.0),)


@probe
def script_has_a_hook(folder):
    """A forward pre-hook, which a script keeps outside forward(), and which acts only on a marker."""
    module = seeded(AuxiliaryScale)
    module.register_forward_pre_hook(_impute)
    return scripted(folder, module, [(torch.tensor([[1.0, -9999, 2, 0]]),)], "x[batch,4]")


class Truncating(nn.Module):
    def forward(self, x):
        if x.size(1) > 300:
            x = x[:, -300:]
        if x.max() > 1000:
            x = x / 32768
        return x.mean(1) * (x.size(1) / 7) + round(x.size(1) / 2)


@probe
def script_branches_on_size_and_value(folder):
    """Branches that ordinary inputs do not take, and Python's rounding of a size."""
    feeds = [*normal((2, 5), (2, 7), (1, 400)), (torch.randn(2, 9) * 9000,)]
    return scripted(folder, seeded(Truncating), feeds, "x[batch,time]")


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 4, batch_first=True, bidirectional=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        states, last = self.gru(packed)
        return nn.utils.rnn.pad_packed_sequence(states, batch_first=True, padding_value=-1.0)[0], last[-1]


@probe
def trace_packs_sequences(folder):
    """Packed sequences, which come back only as long as the longest."""
    feeds = [(torch.randn(3, 6, 3), torch.tensor(lengths)) for lengths in ([6, 2, 4], [2, 3, 3])]
    return traced(folder, seeded(Packed), feeds)


class Pixels(nn.Module):
    def forward(self, one, other):
        return one - other, (one + other) // 2, (one * 1.5).to(torch.uint8), (one > other).sum(1), one.sum(1)


def _pixels():
    return [tuple(torch.randint(170, (2, rows, 6), dtype=torch.uint8)) for rows in (2, 5)]


@probe
def trace_wraps_bytes(folder):
    """Arithmetic on uint8, which wraps round, and sums that do not."""
    return traced(folder, seeded(Pixels), _pixels())


@probe
def export_wraps_bytes(folder):
    """The same as a .pt2."""
    return exported(folder, seeded(Pixels), _pixels())


class Ranking(nn.Module):
    def forward(self, votes):
        return votes.argsort(dim=1, descending=True, stable=True), votes.max(1).indices, votes.median(1).values


@probe
def export_ranks_ties(folder):
    """A stable sort, a maximum's place and a median, on counts with many ties."""
    return exported(folder, seeded(Ranking), [(torch.randint(3, (rows, 20)).float(),) for rows in (2, 6)])


class Capped(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2000, 4, max_norm=1.0)
        with torch.no_grad():
            self.table.weight.mul_(0.05)[1234] = 3

    def forward(self, ids):
        return self.table(ids)


@probe(refused="keeps state")
def trace_caps_an_embedding(folder):
    """max_norm, which rewrites the rows that are looked up. Only one row is too long."""
    return traced(folder, seeded(Capped), [(torch.tensor([[1, 2]]),), (torch.tensor([[1234, 2]]),)])


def _convolutional():
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout2d())
    module(torch.randn(8, 3, 6, 6) * 3 + 1)
    return module


@probe(warned="best.pth")
def frozen_beside_newer_weights(folder):
    """A frozen module has no names for its weights, so newer ones cannot be matched."""
    old, new = seeded(_convolutional), _convolutional()
    torch.jit.freeze(torch.jit.trace(old, torch.randn(1, 3, 6, 6))).save(folder / "model.pt")
    torch.save(new.state_dict(), folder / "best.pth")
    return Upload(folder, calls_of(new, normal((2, 3, 6, 6))), {"inputs": "x[batch,3,6,6]"})


@probe
def trace_put_in_eval_mode_too_late(folder):
    """eval() on a trace clears its flags and leaves its operators in training mode."""
    module = seeded(_convolutional).train()
    trace = torch.jit.trace(module, torch.randn(2, 3, 6, 6), check_trace=False).eval()
    trace.save(folder / "model.pt")
    return Upload(folder, calls_of(module, normal((2, 3, 6, 6), (1, 3, 6, 6))))


class Timestamps(nn.Module):
    def forward(self, seconds):
        return (seconds - 1_700_000_000) / 3600, (seconds.double() * 0.001).floor().long(), seconds.amax(1)


def _seconds():
    return [(torch.randint(1_700_000_000, 1_700_090_000, (rows, 4)),) for rows in (2, 3)]


@probe
def script_computes_with_timestamps(folder):
    """A double constant, which the exporter may round to float32."""
    inputs = [{"name": "seconds", "shape": ["batch", 4], "dtype": "int64"}]
    return scripted(folder, seeded(Timestamps), _seconds(), inputs)


@probe
def export_computes_with_timestamps(folder):
    """The same as a .pt2."""
    return exported(folder, seeded(Timestamps), _seconds())
