"""PyTorch models aimed at numbers in scripts, at frozen and mixed files, and at values that trials rarely hold."""

import math

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional

from tests.probes.probe import Upload, probe
from tests.probes.pytorch import calls_of, exported, normal, scripted, seeded, traced


class Shrinking(nn.Module):
    def forward(self, x):
        scale = min(1.0, 700.0 / x.size(1))
        return x[:, : int(x.size(1) * scale * 0.999 + 0.5)].sum(1) * math.ceil(x.size(1) / 250)


@probe
def script_limits_a_length(folder):
    """int(), min() and ceil() on a size, which bite only on long inputs."""
    return scripted(folder, seeded(Shrinking), normal((2, 9), (2, 251), (1, 600), (1, 1500)), "x[batch,time]")


class Exposure(nn.Module):
    def forward(self, x):
        stops = int(x.max().item() / 40000)
        return x / 2**stops


@probe
def script_truncates_an_item(folder):
    """int() of a value from the data, which is 0 on all ordinary inputs."""
    return scripted(folder, seeded(Exposure), [(torch.rand(2, 3) * top,) for top in (1, 2e5)], "x[batch,3]")


class Backfilling(nn.Module):
    def forward(self, x):
        filled = x.clone()
        for step in range(x.size(1) - 2, -1, -1):
            column = filled[:, step]
            column += torch.where(column == -1, filled[:, step + 1] + 1, torch.zeros_like(column))
        return filled


@probe
def script_fills_backwards(folder):
    """A falling loop that writes through a view with `+=`."""
    gaps = torch.tensor([[-1.0, -1, 4, -1, 2], [3, -1, -1, -1, -1]])
    return scripted(folder, seeded(Backfilling), [(gaps,), (gaps[:, :1],)], "x[batch,time]")


class Ensemble(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({name: nn.Linear(3, 2) for name in ("wind", "rain", "heat")})

    def forward(self, x):
        results: dict[str, Tensor] = {}
        for name, head in self.heads.items():
            results[name] = head(x)
        results["wind"] = results["wind"].abs()
        return results


@probe
def script_names_its_heads(folder):
    """A dictionary filled from a ModuleDict, with results of one shape."""
    return scripted(folder, seeded(Ensemble), normal((3, 3)), "x[batch,3]")


def _normalising():
    module = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.Hardswish(), nn.Dropout(0.3))
    module(torch.randn(8, 2, 6) * 3 + 1)
    return module


class Serving(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x).flatten(1).softmax(1)


@probe
def trace_around_a_training_script(folder):
    """A trace that calls a script, which was left in training mode and keeps both modes."""
    inner = seeded(_normalising).train()
    trace = torch.jit.trace(Serving(torch.jit.script(inner)), torch.randn(2, 2, 6), check_trace=False)
    trace.save(folder / "model.pt")
    return Upload(folder, calls_of(trace, normal((2, 2, 6), (5, 2, 6))))


@probe
def script_in_eval_mode_around_a_training_trace(folder):
    """The reverse, with every flag cleared and no `if` in the script."""
    inner = seeded(_normalising).train()
    torch.jit.script(Serving(torch.jit.trace(inner, torch.randn(2, 2, 6), check_trace=False))).eval().save(
        folder / "model.pt"
    )
    return Upload(folder, calls_of(Serving(inner), normal((2, 2, 6), (1, 2, 6))), {"inputs": "x[batch,2,6]"})


@probe
def frozen_script(folder):
    """A frozen script, whose batch norm is folded and whose weights are constants."""
    module = seeded(_normalising)
    torch.jit.freeze(torch.jit.script(module)).save(folder / "model.pt")
    return Upload(folder, calls_of(module, normal((2, 2, 6), (1, 2, 40))), {"inputs": "input[batch,2,time]"})


class Recent(nn.Module):
    def forward(self, x):
        if x.shape[1] > 64:
            x = x[:, -64:]
        return x.mean(1)


@probe(warned="64")
def export_holds_for_short_inputs(folder):
    """A .pt2 whose free size has an upper bound, because of a branch that it does not hold."""
    return exported(folder, seeded(Recent), normal((2, 20), (2, 90)), [{0: Dim.AUTO, 1: Dim.AUTO}])


class Chunking(nn.Module):
    def forward(self, x):
        return x.softmax(1) if len(x) <= 32 else x.log_softmax(1)


@probe(warned="x.shape[0] == 4")
def export_holds_for_small_batches(folder):
    """The same for the batch, which len() fixes."""
    return exported(folder, seeded(Chunking), normal((4, 3), (40, 3)), [{0: Dim.AUTO}])


class Cosine(nn.Module):
    def forward(self, one, other):
        return functional.cosine_similarity(one, other), functional.normalize(one, p=1), torch.xlogy(one.abs(), other)


def _faint():
    return [tuple(torch.rand(2, 3, 4) * scale) for scale in (1, 1e-6, 1e-10, 0)]


@probe
def trace_compares_faint_vectors(folder):
    """Epsilons that are applied to each norm or to their product."""
    return traced(folder, seeded(Cosine), _faint())


@probe
def export_compares_faint_vectors(folder):
    """The same as a .pt2."""
    return exported(folder, seeded(Cosine), _faint())


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(2, 4)

    def forward(self, x):
        return self.norm(x), x.std(2), x.logsumexp(2)


@probe
def export_normalises_a_large_offset(folder):
    """Variances of readings far from zero, such as pressures, which a mean of squares would lose."""
    feeds = [*normal((2, 4, 9)), (torch.randn(2, 4, 9) + 1013,)]
    upload = exported(folder, seeded(Offset), feeds)
    return Upload(upload.path, upload.calls, tolerance=1e-3)


class Dropping(nn.Module):
    def forward(self, kept, ignored, gain):
        return kept * gain


@probe
def script_ignores_an_input(folder):
    """An unused input between two others of one shape, all renamed by position."""
    return scripted(folder, seeded(Dropping), [tuple(torch.randn(3, 2, 4))], "a[batch,4],b[batch,4],c[batch,4]")


class Accumulating(nn.Module):
    def forward(self, x, cache):
        cache[:, 1:] = cache[:, :-1].clone()
        cache[:, 0] = x
        return cache.mean(1)


@probe(warned="cache")
def export_writes_to_its_input(folder):
    """State that the caller holds and the model writes in place, so that a second call sees it."""
    module, x, cache = seeded(Accumulating), torch.randn(2, 3), torch.zeros(2, 4, 3)
    exported(folder, module, [(x, cache)])
    held = cache.clone()
    return Upload(folder, [([x, cache], [module(x, held)]) for _ in range(2)])
