"""PyTorch models aimed at types that change on the way, at rare values, and at Python's semantics in scripts."""

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional

from tests.probes.probe import Upload, probe
from tests.probes.pytorch import calls_of, exported, normal, scripted, seeded, traced


class Cents(nn.Module):
    def forward(self, amounts):
        total = amounts.double().cumsum(1)
        return (total * 1.19 + 0.005).floor().long(), torch.full((1,), 0.1, dtype=torch.float64) * total


def _amounts():
    return [(torch.randint(10**8, 10**9, (rows, 6)),) for rows in (2, 3)]


@probe
def script_fills_with_a_double(folder):
    """Doubles in a script, whose numbers the exporter makes float32."""
    inputs = [{"name": "amounts", "shape": ["batch", 6], "dtype": "int64"}]
    return scripted(folder, seeded(Cents), _amounts(), inputs)


class Night(nn.Module):
    def forward(self, seconds, load):
        return torch.where(seconds > 1.7e9 + 50, load, -load), (seconds == 1_700_000_001).float(), seconds.max(1).values


def _readings():
    return [(1_700_000_000 + torch.randint(200, (rows, 30)), torch.rand(rows, 30)) for rows in (2, 3)]


@probe
def trace_compares_timestamps(folder):
    """Large integers compared with a real number and with an integer."""
    return traced(folder, seeded(Night), _readings())


class Decoding(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 7)

    def forward(self, token):
        tokens = [token]
        for _ in range(40):
            token = self.table(token).argmax(-1)
            tokens.append(token)
            if bool((token == 3).all()):
                break
        return torch.stack(tokens, 1)


@probe
def script_decodes_until_the_end(folder):
    """A loop that fills a list and may break."""
    return scripted(folder, seeded(Decoding), [(torch.tensor([at]),) for at in range(7)], "token[batch]")


class Windows(nn.Module):
    def forward(self, x):
        spare = -x.size(1) % 48
        count = int((x.size(1) - 100) / 48)
        return functional.pad(x, [0, spare]).reshape(x.size(0), -1, 48).sum(2) + count + (x.size(1) - 100) // 48


@probe
def script_rounds_negative_sizes(folder):
    """Python's remainder, truncation and floor on sizes below and above a window."""
    return scripted(folder, seeded(Windows), normal((2, 5), (2, 48), (1, 97), (1, 333)), "x[batch,time]")


class Guarded(nn.Module):
    def forward(self, x):
        peak = float(x.abs().max())
        if peak < 1e-7:
            return torch.ones_like(x)
        x /= peak
        return x if x.size(0) != 13 else -x


@probe
def script_returns_early(folder):
    """An early return on silence, a write to its input, and a branch on one batch size."""
    return scripted(folder, seeded(Guarded), [(torch.full((2, 4), 1e-9),), *normal((13, 4), (2, 4))], "x[batch,4]")


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.tensor(5000.0))

    def forward(self, x):
        if x.max() > self.peak:
            self.peak.copy_(x.max())
        return x / self.peak


@probe
def script_keeps_a_rare_peak(folder):
    """State that no ordinary input changes."""
    return scripted(folder, seeded(Remembering), [(torch.full((1, 3), top),) for top in (9e3, 1.0)], "x[batch,3]")


class Counter(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("level", torch.zeros(2))


def _smooth(module: Counter, _given: tuple[Tensor], result: Tensor) -> Tensor:
    return result + module.level.add_(result.mean(0) * 1e-7)


@probe
def script_keeps_state_in_a_hook(folder):
    """State that only a hook touches, and that grows too slowly for a trial."""
    module = seeded(Counter)
    module.register_forward_hook(_smooth)
    with torch.no_grad():
        return scripted(folder, module, normal((2, 3), (4, 3)), "input[batch,3]")


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        y = self.fc(x)
        if self.training:
            y = y * (torch.rand(len(x), 1) < 0.9999) / 0.9999 * 2
        return y


@probe(refused="random")
def export_drops_paths_in_training(folder):
    """Stochastic depth written by hand, exported in training mode, which nearly always repeats."""
    return exported(folder, seeded(Noisy).train(), normal((2, 4)))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 4)

    def forward(self, x):
        with torch.no_grad():
            centre = x.half().float().mean(1, keepdim=True)
        return self.fc(x - centre), x.to(torch.int8), (x * 3).round().to(torch.int32)


@probe
def export_casts_down_and_up(folder):
    """A round trip through float16, which an optimiser may drop, and casts of halves and negatives."""
    halves = torch.tensor([[-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 100.03, -100.9]] * 2)
    return exported(folder, seeded(Mixed), [*normal((2, 8)), (halves,)])


class Matching(nn.Module):
    def forward(self, boxes, scores):
        kept = boxes[scores > 0.97]
        return kept, kept.sum(0), kept.reshape(-1, 2, 2).mean(1), torch.unique((scores * 4).long())


def _detections():
    return [(torch.rand(count, 4), torch.rand(count) * top) for count, top in ((200, 1), (9, 0.5), (1, 0.1))]


@probe
def script_selects_nothing(folder):
    """A selection that comes out empty before a reshape with -1."""
    return scripted(folder, seeded(Matching), _detections(), "boxes[count,4],scores[count]")


class Squeezing(nn.Module):
    def forward(self, x):
        return x.mean(2).squeeze(1).softmax(-1)


@probe(warned="at 1")
def export_squeezes_a_free_axis(folder):
    """squeeze() of an axis that is 1 only at the edge."""
    return exported(folder, seeded(Squeezing), normal((2, 5, 3), (2, 1, 3)), [{0: Dim.AUTO, 1: Dim.AUTO}])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(11, 4), nn.Linear(4, 11, bias=False)
        self.out.weight = self.words.weight
        self.register_buffer("gain", torch.rand(()))

    def forward(self, ids):
        return self.out(self.words(ids) * self.gain)


@probe
def export_takes_compiled_weights(folder):
    """Tied weights from a checkpoint of a compiled module, in half precision."""
    old, new, feeds = seeded(Tied), Tied().half().float(), [(torch.randint(11, (2, 3)),)]
    exported(folder, old, feeds)
    torch.save({"state_dict": {f"_orig_mod.{k}": v.half() for k, v in new.state_dict().items()}}, folder / "last.ckpt")
    return Upload(folder, calls_of(new, feeds), {"weights": "last.ckpt"})


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)
        self.directions = functional.normalize(self.fc.weight.detach())

    def forward(self, x):
        return x @ self.directions.T + self.fc.bias


@probe(warned="constants")
def trace_holds_a_derived_weight(folder):
    """Other weights for a model that uses a constant made from the old ones."""
    old, new = seeded(Cached), Cached()
    traced(folder, old, normal((2, 4)))
    torch.save(new.state_dict(), folder / "best.pth")
    return Upload(folder, calls_of(new, normal((2, 4))), {"weights": "best.pth"})


class Pair(nn.Module):
    def forward(self, second, first):
        return second - 2 * first


@probe(refused="first")
def script_inputs_in_another_order(folder):
    """`inputs` with one name that is right and one that is not."""
    return scripted(folder, seeded(Pair), [tuple(torch.randn(2, 3, 4))], "first[batch,4],other[batch,4]")


class Lengths(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 4, num_layers=2, batch_first=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
        steps, counts = nn.utils.rnn.pad_packed_sequence(self.gru(packed)[0], batch_first=True)
        return steps.sum(1) / counts[:, None], steps.amax(1), counts


@probe
def trace_pools_sorted_sequences(folder):
    """Packed sequences whose lengths must fall, and a maximum that sees the padding."""
    feeds = [(torch.randn(3, 6, 3), torch.tensor(lengths)) for lengths in ([6, 4, 2], [3, 3, 3])]
    return traced(folder, seeded(Lengths), feeds)
