"""PyTorch models aimed at the repairs of the fourth round, and at ordinary networks that should draw no warning."""

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional

from tests.probes.probe import Upload, probe
from tests.probes.pytorch import calls_of, exported, normal, scripted, seeded, traced


def _backbone():
    layers = (nn.Conv2d(3, 4, 3, 2), nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, 2, 1), nn.Upsample(scale_factor=2))
    return nn.Sequential(*layers, nn.Flatten())


@probe
def export_frees_a_picture(folder):
    """A plain network with free sizes, whose many guards are the exporter's own."""
    free = [{0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO}]
    return exported(folder, seeded(_backbone), normal((2, 3, 32, 32), (1, 3, 5, 9), (3, 3, 41, 18)), free)


class Upright(nn.Module):
    def forward(self, x):
        if x.shape[1] > x.shape[2]:
            x = x.transpose(1, 2)
        return x.mean(1).amax(1)


@probe(warned="x.shape[1]")
def export_holds_for_wide_pictures(folder):
    """A guard that compares two sizes."""
    return exported(folder, seeded(Upright), normal((2, 4, 9), (2, 9, 4)), [dict.fromkeys(range(3), Dim.AUTO)])


class Budget(nn.Module):
    def forward(self, x):
        return x.relu().sum(1) if x.shape[0] < 50 else x.sum(1)


@probe(warned="50")
def export_holds_below_a_batch_size(folder):
    """A bound on a free batch that comes from a branch."""
    return exported(folder, seeded(Budget), normal((4, 3), (60, 3)), [{0: Dim.AUTO}])


class KeyCache(nn.Module):
    def forward(self, key, keys, position):
        keys.index_copy_(1, position, key)
        return (keys * key).sum(2)


@probe(warned="keys")
def lowered_export_fills_a_cache(folder):
    """A cache among the inputs, whose update a functional graph returns apart from its results."""
    module, key, keys = seeded(KeyCache), torch.randn(2, 1, 3), torch.zeros(2, 4, 3)
    program = torch.export.export(module, (key, keys.clone(), torch.tensor([0]))).run_decompositions()
    torch.export.save(program, folder / "model.pt2")
    held, steps = keys.clone(), [torch.tensor([0]), torch.tensor([1])]
    return Upload(folder, [([key, keys, step], [module(key, held, step)]) for step in steps])


class Smoothing(nn.Module):
    def forward(self, x, memory: tuple[Tensor, Tensor]):
        level, trend = memory
        level.mul_(0.5).add_(x)
        return level + trend


@probe(refused="aten::mul_")
def script_writes_into_a_tuple(folder):
    """The same for one element of a tuple."""
    module, (x, level, trend) = seeded(Smoothing), torch.randn(3, 2, 3)
    torch.jit.script(module).save(folder / "model.pt")
    held = level.clone()
    calls = [([x, level, trend], [module(x, (held, trend))]) for _ in range(2)]
    return Upload(folder, calls, {"inputs": "x[batch,3],memory_0[batch,3],memory_1[batch,3]"})


class Ratio(nn.Module):
    def forward(self, counts):
        share = float(counts.sum()) / float(counts.numel())
        return counts * share + int(counts.max()) // 7


@probe
def script_makes_numbers_of_integers(folder):
    """float() and int() of integer tensors, some too large for float32."""
    feeds = [(torch.tensor([[3, 0, -4]]),), (torch.tensor([[2**25 + 1, 2**25 + 3, 7]]),)]
    return scripted(folder, seeded(Ratio), feeds, [{"name": "counts", "shape": ["batch", 3], "dtype": "int64"}])


class TextEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.attention = nn.Embedding(30, 8), nn.MultiheadAttention(8, 2, dropout=0.1, batch_first=True)

    def forward(self, ids, padding):
        x = self.words(ids)
        return self.attention(x, x, x, key_padding_mask=padding, need_weights=False)[0].mean(1)


@probe
def script_attends_with_an_untyped_mask(folder):
    """A mask that PyTorch takes as flags or as a bias, with different meanings, in a script saved while training."""
    feeds = [(torch.randint(30, (2, 5)), torch.tensor([[False] * 3 + [True] * 2, [False] * 5]))]
    return scripted(folder, seeded(TextEncoder).train(), feeds, "ids[batch,5],padding[batch,5]")


class Picking(nn.Module):
    def forward(self, x, chosen):
        return x[chosen].sum(0)


@probe(warned="dtype")
def script_indexes_by_a_mask(folder):
    """An index that runs as row numbers and as a mask."""
    feeds = [(torch.randn(4, 3), torch.tensor([True, False, True, True]))]
    return scripted(folder, seeded(Picking), feeds, "x[batch,3],chosen[batch]")


class Spread(nn.Module):
    def forward(self, x):
        middle, at = x.median(-1)
        return middle, at, x.median(), x.sort(dim=-1, descending=True, stable=True)[1]


@probe
def script_takes_medians_of_ties(folder):
    """Medians and a stable sort of even and odd lengths, with ties and infinities."""
    feeds = [(torch.randint(3, (2, size)).float().log(),) for size in (1, 2, 7, 40)]
    return scripted(folder, seeded(Spread), feeds, "x[batch,time]")


class Rounding(nn.Module):
    def forward(self, x):
        narrow = torch.full((3,), 0.1).double()
        return ((x - narrow) * 1e9).round(), ((x - 0.1) * 1e9).round(), functional.leaky_relu(-x, 0.1) * 1e9 // 1


@probe
def export_mixes_both_precisions(folder):
    """One number that is float32 in one place and float64 in others."""
    return exported(folder, seeded(Rounding), [(torch.full((2, 3), 0.1, dtype=torch.float64),)])


class Squashing(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))

    def forward(self, x):
        return self.fc(x).tanh()


@probe
def trace_takes_averaged_weights(folder):
    """Other weights for a weight-normalised layer, from a checkpoint that also holds an optimiser."""
    old, new, feeds = seeded(Squashing), Squashing(), normal((2, 4))
    traced(folder, old, feeds)
    torch.save({"ema": new.state_dict(), "optimiser": torch.optim.Adam(new.parameters()).state_dict()}, folder / "e.pt")
    return Upload(folder, calls_of(new, feeds), {"weights": "e.pt"})
