"""Small models that are aimed at what the PyTorch source has to work out: aliases, stored values and control flow."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

from tests.sweep_pytorch.case import case, edgy, layer, real, whole

X = edgy(-3, 6, 4)
SEQUENCE = edgy(-3, -6, 4)
IMAGE = real(-3, 4, -9, -12)


def _decode_boxes(x):
    y = x.sigmoid()
    y[..., :2] = y[..., :2] * 2 - 0.5
    y[..., 2:] = (y[..., 2:] * 2) ** 2
    return y


def _clip_boxes(x):
    y = x.clone()
    y[..., 0].clamp_(-500, 50)
    y[..., 1::2].clamp_(min=-500)
    return y


def _read_between_writes(x):
    y = x + 1
    row = y[:, 0]
    before = row * 2
    y.masked_fill_(x == -999, 0)
    between = row * 2
    row.add_(1)
    return before, between, row, y


def _swap_columns(x):
    y = x * 1
    first = y[..., 0].clone()
    y[..., 0] = y[..., -1]
    y[..., -1] = first
    return y


def _fill_a_new_tensor(x):
    y = x.new_zeros(x.shape[0], 8, 4)
    y[:, 1:-1] = x
    y[:, 0].fill_(3)
    y.permute(0, 2, 1)[:, 1, ::3].zero_()
    return y


def _write_to_unbound_rows(x):
    y = x * 2
    for row in y.unbind(2)[::2]:
        row.masked_fill_(row < -1500, 0)
    return y


def _write_after_a_change_of_shape(x):
    y = x * 2
    y.unsqueeze_(1)
    y[:, :, 1:].clamp_(min=-1000)
    return y


def _write_through(view):
    def function(x):
        y = x * 2
        view(y).clamp_(min=-1000)
        return y

    return function


def _write_integers(x):
    y = x.long()
    y[:, 1] = x[:, 0] * 1.5
    y[:, 2:4] //= 7
    return y


def _write_by_indices(x):
    y = x * 2
    y[:, 1:, [0, -1]] = x[:, 1:, :2]
    y.view(-1, 24)[:, torch.tensor([3, 5])] = 7.0
    return y


def aliases():
    for function in (
        *(_decode_boxes, _clip_boxes, _read_between_writes, _swap_columns, _fill_a_new_tensor, _write_to_unbound_rows),
        *(_write_after_a_change_of_shape, _write_integers, _write_by_indices),
    ):
        yield case(f"alias{function.__name__.replace('_', '-')}", function, X)
    yield case("alias-only-the-view-is-read", lambda x: (x * 2)[:, 0].neg_(), X)
    yield case("alias-only-the-slice-is-read", lambda x: (x * 2)[:, 1:].masked_fill_(x[:, 1:] == -999, 0), X)
    yield case("alias-only-the-copy-is-read", lambda x: (x * 2)[:, 1:].copy_(x[:, :1]), X)
    yield case("alias-only-the-indexed-is-read", lambda x: (x * 2)[:, 1].index_put_((x[:, 0] == -999,), x[0, 0, 0]), X)
    for name, view in {
        "contiguous": lambda y: y.contiguous(),
        "float": lambda y: y.float(),
        "double": lambda y: y.double(),
        "narrow": lambda y: y.narrow(1, -3, 2),
        "split": lambda y: y.split([1, 3], 2)[1],
        "expand": lambda y: y.expand(-1, -1, 4),
        "unflatten": lambda y: y.unflatten(2, (2, 2))[..., 1],
        "movedim": lambda y: y.movedim(1, 2)[:, -1],
        "empty-slice": lambda y: y[:, 4:2],
        "indexed-copy": lambda y: y[:, [0, 1]],
        "copying-reshape": lambda y: y[:, :, :3].reshape(y.shape[0], -1),
    }.items():
        yield case(f"alias-{name}", _write_through(view), SEQUENCE)


class Stored(nn.Module):
    """A layer with a buffer and a counter, which `step` may write."""

    def __init__(self, step):
        super().__init__()
        self.step, self.linear = step, nn.Linear(4, 4)
        self.register_buffer("scratch", torch.ones(4))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        return self.step(self, x)


def _count(module, x):
    module.calls += 1
    return module.linear(x)


def _keep_a_summary(module, x):
    module.scratch.mul_(0.9).add_(x.mean((0, 1)))
    return module.linear(x)


def _work_in_a_buffer(module, x):
    module.scratch.copy_(x.amax((0, 1)))
    return x - module.scratch


def _clamp_a_buffer(module, x):
    return x * module.scratch.clamp_(min=-9)


def _add_to_a_copy(module, x):
    return module.scratch.expand_as(x).contiguous().add_(x)


def stored_values():
    for step in (_count, _keep_a_summary, _work_in_a_buffer, _clamp_a_buffer, _add_to_a_copy):
        yield layer(f"stored{step.__name__.replace('_', '-')}", partial(Stored, step), real(3, 6, 4))


class Recurrence(nn.Module):
    def forward(self, x):
        result, hidden = torch.zeros_like(x), torch.zeros_like(x[:, 0])
        for step in range(x.size(1)):
            hidden *= 0.5
            hidden += x[:, step]
            result[:, step] = hidden
        return result


class BlankingInALoop(nn.Module):
    def forward(self, x):
        y = x * 2
        for column in range(3):
            y[:, :, column].masked_fill_(x[:, :, column] == -999, 0)
        return y


class BlankingInABranch(nn.Module):
    def forward(self, x):
        y = x * 2
        flat = y.view(x.size(0), -1)
        if x.size(1) > 5:
            flat.clamp_(min=-1000)
        return y


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.drop = nn.Dropout(inplace=True)

    def forward(self, x):
        y = self.body(x)
        y += x
        y = self.drop(functional.adaptive_avg_pool2d(y, 1).flatten(1))
        return y + torch.randn_like(y) if self.training else y * 2


class WithDefaults(nn.Module):
    def forward(self, x, mask: torch.Tensor | None = None, gain: float = 1.5, how: str = "sum"):
        x = x * gain if mask is None else x * mask
        return x.sum(1) if how == "sum" else x.mean(1)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return {"half": x[:, : (x.size(1) - 9) // 2], "rest": x * (-x.size(1) % 4)}


class SteppingDown(nn.Module):
    def forward(self, x):
        parts = []
        for part in x.chunk(2, 2):
            y = part * 2
            y += 1
            parts.append(y)
        return torch.cat(parts, 1)


def scripts():
    for make in (Recurrence, BlankingInALoop, BlankingInABranch, WithDefaults, Counting, SteppingDown):
        yield layer(f"script-{make.__name__}", make, SEQUENCE, is_scripted=True)
    yield layer("script-Residual", Residual, IMAGE, is_scripted=True, is_training=True)
    for name, make in {
        "bilinear": partial(nn.Upsample, scale_factor=2, mode="bilinear"),
        "to-size": partial(nn.Upsample, size=(46, 22)),
        "adaptive-pool": partial(nn.AdaptiveAvgPool2d, (2, 5)),
        "instance-norm": partial(nn.InstanceNorm2d, 4, affine=True),
        "group-norm": partial(nn.GroupNorm, 2, 4),
    }.items():
        yield layer(f"script-{name}", make, IMAGE, is_scripted=True, is_training=True)


def arithmetic_on_sizes():
    yield case("size-floordiv-negative", lambda x: x * (-x.shape[1] // 4), SEQUENCE)
    yield case("size-ceil-division", lambda x: x[:, : -(-x.shape[1] // 4)], SEQUENCE)
    yield case("size-roll", lambda x: x.roll([x.shape[1] // 2], [1]), SEQUENCE)
    yield case("size-scale", lambda x: x / x.shape[1] ** 0.5, SEQUENCE)
    yield case("bytes-floordiv", lambda x: x // 16 + x % 16, whole(-3, 9, within=(0, 255), dtype="uint8"))
    yield case("hash-of-ids", lambda x: (x * 2654435761).sum(1) % 1009, whole(-3, 2, within=(0, 2**30)))
    yield case("shift-by-tensor", lambda x: (x[..., None] >> torch.arange(40)) & 1, whole(-3, 2, within=(0, 2**40)))


CASES = [*aliases(), *stored_values(), *scripts(), *arithmetic_on_sizes()]
