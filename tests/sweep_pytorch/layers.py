"""Normalisation, attention, recurrence and embeddings; models saved in training mode; scripted models."""

from functools import partial
from itertools import product

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tests.sweep_pytorch.case import Input, case, edgy, layer, real, whole

IMAGE = real(-3, 4, 5, 6)
SEQUENCE = real(-3, 5, 4)
HEADS = real(-3, 2, 5, 4)
IDS = whole(-3, 5, within=(0, 8))


def _mask(*shape):
    """A mask whose first row is all set and whose second is all clear."""

    def make(random, sizes):
        mask = random.random(sizes) < 0.5
        mask[0], mask[1] = True, False
        return mask

    return Input(shape, "bool", make=make)


def normalisation():
    yield layer("batch_norm", partial(nn.BatchNorm2d, 4), IMAGE)
    yield layer("batch_norm-plain", partial(nn.BatchNorm1d, 5, affine=False, eps=0.1), SEQUENCE)
    yield layer("batch_norm-of-the-batch", partial(nn.BatchNorm2d, 4, track_running_stats=False), real(3, 4, 5, 6))
    yield layer("instance_norm", partial(nn.InstanceNorm2d, 4, affine=True), IMAGE)
    yield layer("instance_norm-tracked", partial(nn.InstanceNorm2d, 4, track_running_stats=True), IMAGE)
    yield layer("group_norm", partial(nn.GroupNorm, 2, 4), IMAGE)
    yield layer("layer_norm", partial(nn.LayerNorm, (5, 6)), IMAGE)
    yield layer("rms_norm", partial(nn.RMSNorm, 6), IMAGE)
    yield layer("local_response_norm", partial(nn.LocalResponseNorm, 2, alpha=0.5), IMAGE)
    yield layer("weight_norm", lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), SEQUENCE)
    yield layer("prelu", partial(nn.PReLU, 4), IMAGE)
    yield layer("bilinear", partial(nn.Bilinear, 4, 4, 2), SEQUENCE, SEQUENCE)


def attention():
    attend, mask = functional.scaled_dot_product_attention, _mask(-3, 1, 5, 5)

    def bias(keep, hidden):
        return torch.zeros_like(keep, dtype=torch.float32).masked_fill(~keep, hidden)

    yield case("attention", attend, HEADS, HEADS, HEADS)
    yield case("attention-scale", lambda x: attend(x, x, x, scale=0.2), HEADS)
    yield case("attention-causal", lambda x: attend(x[:, :, :3], x, x, is_causal=True), HEADS)
    yield case("attention-free-length", lambda x: attend(x, x, x, is_causal=True), real(-3, 2, -5, 4))
    yield case("attention-without-heads", lambda x: attend(x, x, x), SEQUENCE)
    yield case("attention-grouped", lambda x, y: attend(x, y, y, enable_gqa=True), real(-3, 4, 5, 4), HEADS)
    yield case("attention-flags", lambda x, keep: attend(x, x, x, keep), HEADS, mask)
    yield case("attention-infinite-bias", lambda x, keep: attend(x, x, x, bias(keep, -torch.inf)), HEADS, mask)
    yield case("attention-lowest-bias", lambda x, keep: attend(x, x, x, bias(keep, torch.finfo().min)), HEADS, mask)
    yield case("attention-decomposed", lambda x, keep: attend(x, x, x, keep), HEADS, mask, is_decomposed=True)
    heads = partial(nn.MultiheadAttention, 4, 2, batch_first=True)
    yield layer("multihead", heads, SEQUENCE, call=lambda m, x: m(x[:, :2], x, x))
    yield layer("multihead-padded", heads, SEQUENCE, _mask(-3, 5), call=lambda m, x, p: m(x[:, :1], x, x, p, False)[0])
    decoder = partial(nn.TransformerDecoderLayer, 4, 2, 8, batch_first=True, norm_first=True)
    yield layer("transformer-decoder", decoder, SEQUENCE, SEQUENCE)


def recurrence():
    for kind, deep in product(("LSTM", "GRU", "RNN"), (False, True)):
        make = partial(getattr(nn, kind), 4, 3, 1 + deep, batch_first=True, bidirectional=deep)
        yield layer(f"{kind.lower()}{'-deep' * deep}", make, SEQUENCE, call=lambda m, x: m(x)[0])
    yield layer("lstm-states", partial(nn.LSTM, 4, 3, bias=False, batch_first=True), SEQUENCE)
    yield layer("rnn-relu", partial(nn.RNN, 4, 3, nonlinearity="relu", batch_first=True), SEQUENCE)
    for kind in ("LSTMCell", "GRUCell", "RNNCell"):
        yield layer(kind.lower(), partial(getattr(nn, kind), 4, 3), real(-3, 4))


def embeddings():
    flat = whole(9, within=(0, 8))
    starts = Input((4,), "int64", make=lambda random, _: np.sort([0, *random.choice([0, 2, 2, 5, 9], 3)]))
    bounds = Input((4,), "int64", make=lambda random, _: np.sort([0, 9, *random.choice([0, 2, 2, 5, 9], 2)]))
    yield layer("embedding", partial(nn.Embedding, 9, 3, padding_idx=0), IDS)
    yield layer("embedding-of-hashes", partial(nn.Embedding, 9, 3), whole(-3, 5, within=(0, 2**40)), call=_hashed)
    for mode in ("sum", "mean", "max"):
        bag = partial(nn.EmbeddingBag, 9, 3, mode=mode)
        yield layer(f"bag-{mode}-rows", bag, IDS)
        yield layer(f"bag-{mode}-offsets", bag, flat, starts)
        yield layer(f"bag-{mode}-padding", partial(bag, padding_idx=2), whole(9, within=(1, 3)), starts)
    yield layer("bag-last-offset", partial(nn.EmbeddingBag, 9, 3, include_last_offset=True), flat, bounds)
    yield layer("bag-weighted", partial(nn.EmbeddingBag, 9, 3, mode="sum"), flat, starts, real(9))


def _hashed(table, ids):
    return table(ids // 9 % 9) * table(ids % 9)


def training():
    def first(module, x):
        return module(x)[0]

    def after_convolution(make):
        return lambda: nn.Sequential(nn.Conv2d(4, 4, 1), make())

    makers = {
        "dropout": nn.Dropout,
        "dropout-in-place": partial(nn.Dropout, inplace=True),
        "dropout2d": partial(nn.Dropout2d, 0.3),
        "alpha_dropout": partial(nn.AlphaDropout, 0.3),
        "feature_alpha_dropout": partial(nn.FeatureAlphaDropout, 0.3),
        "rrelu": nn.RReLU,
        "batch_norm": partial(nn.BatchNorm2d, 4),
        "instance_norm": partial(nn.InstanceNorm2d, 4, affine=True, track_running_stats=True),
    }
    for lowered in (False, True):
        ending, settings = "-decomposed" * lowered, {"is_training": True, "is_decomposed": lowered}
        for name, make in makers.items():
            yield layer(f"training-{name}{ending}", after_convolution(make), IMAGE, **settings)
        encoder = partial(nn.TransformerEncoderLayer, 4, 2, 8, batch_first=True)
        yield layer(f"training-transformer{ending}", encoder, SEQUENCE, **settings)
        recurrent = partial(nn.GRU, 4, 3, 2, batch_first=True, dropout=0.5)
        yield layer(f"training-gru{ending}", recurrent, real(-3, 2, 4), call=first, **settings)
    for name, make in makers.items():
        yield layer(f"training-{name}-scripted", after_convolution(make), IMAGE, is_training=True, is_scripted=True)


class Heading(nn.Module):
    def forward(self, x):
        return torch.atan2(x[..., 0], x[..., 1]) + functional.logsigmoid(x[..., 2]) + x[..., 3] // 2


class Blanking(nn.Module):
    def forward(self, x):
        y = x * 2
        y.view(-1, 20).masked_fill_(x.view(-1, 20) == -999, 0)
        return y


class Halving(nn.Module):
    def forward(self, x):
        return functional.interpolate(x[..., : x.size(3) // 2], size=[x.size(2) * 3 // 2, 22])


class Attending(nn.Module):
    def forward(self, x, keep):
        return functional.scaled_dot_product_attention(x, x, x, keep, 0.5 if self.training else 0.0)


def scripted():
    yield layer("scripted-arithmetic", Heading, edgy(-3, 5, 4), is_scripted=True)
    yield layer("scripted-write-through-view", Blanking, edgy(-3, 5, 4), is_scripted=True)
    yield layer("scripted-resize", Halving, real(-3, 2, -9, -12), is_scripted=True)
    yield layer("scripted-attention", Attending, HEADS, _mask(-3, 1, 5, 5), is_scripted=True, is_training=True)
    yield layer("scripted-bag", partial(nn.EmbeddingBag, 9, 3), IDS, is_scripted=True)
    yield layer("scripted-upsample", partial(nn.Upsample, scale_factor=2), real(-3, 2, -9, -12), is_scripted=True)


CASES = [*normalisation(), *attention(), *recurrence(), *embeddings(), *training(), *scripted()]
