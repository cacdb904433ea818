"""Attention layers saved without gradients, where PyTorch takes its fused kernels, and the same layers scripted."""

from functools import partial
from itertools import product

import numpy as np
import torch
from torch import nn

from tests.sweep_pytorch.case import Input, in_each_form, layer, real

STEPS = real(-3, 5, 8)


def _padding(random, shape):
    return np.arange(shape[1]) >= random.integers(1, shape[1] + 1, (shape[0], 1))


def _gaps(random, shape):
    return (random.random(shape) < 0.4) & (np.arange(shape[-1]) != 1)


PADDING, GAPS = Input((-3, 5), "bool", make=_padding), Input((-3, 5), "bool", make=_gaps)
HIDDEN = Input((5, 5), "bool", make=_gaps)


def _without_gradients(module, _):
    return module.requires_grad_(False)


def encoder(is_nested=True, norm=None, **settings):
    one = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **settings)
    return nn.TransformerEncoder(one, 2, norm, enable_nested_tensor=is_nested)


class Calling(nn.Module):
    def __init__(self, make, **settings):
        super().__init__()
        self.inner = make(**settings)


class Padded(Calling):
    def forward(self, x, padding):
        return self.inner(x, src_key_padding_mask=padding)


class Masked(Calling):
    def forward(self, x, hidden):
        return self.inner(x, hidden)


class Causal(Calling):
    def forward(self, x, padding):
        later = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        return self.inner(x, later, padding)


class Reading(nn.Module):
    """A text classifier, whose padding is the id 1."""

    def __init__(self):
        super().__init__()
        self.words, self.encoder, self.head = nn.Embedding(9, 8), encoder(), nn.Linear(8, 2)

    def forward(self, ids):
        return self.head(self.encoder(self.words(ids), src_key_padding_mask=ids == 1).mean(1))


class Translating(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Transformer(8, 2, 1, 1, 12, batch_first=True)

    def forward(self, source, target, padding):
        later = torch.full((target.size(1), target.size(1)), float("-inf")).triu(1)
        return self.inner(source, target, None, later, None, padding, None, padding)


class Heads(nn.Module):
    def __init__(self, needs_weights=True, averages=True, batch_first=True, **settings):
        super().__init__()
        self.inner = nn.MultiheadAttention(8, 2, batch_first=batch_first, **settings)
        self.needs_weights, self.averages = needs_weights, averages

    def forward(self, x):
        return self.inner(x, x, x, need_weights=self.needs_weights, average_attn_weights=self.averages)


class PaddedHeads(Heads):
    def forward(self, x, padding):
        return self.inner(x, x, x, padding, self.needs_weights)[0]


class MaskedHeads(Heads):
    def forward(self, x, hidden):
        return self.inner(x, x, x, attn_mask=hidden)


class CrossHeads(Heads):
    def forward(self, x, memory, padding):
        return self.inner(x, memory, memory, padding, self.needs_weights)[0]


forms = partial(in_each_form, finish=_without_gradients)


def encoders():
    for activation, is_norm_first in product(("relu", "gelu"), (False, True)):
        make = partial(encoder, activation=activation, norm_first=is_norm_first, layer_norm_eps=0.01)
        yield from forms(f"fused-{activation}{'-norm-first' * is_norm_first}", make, STEPS)
    yield from forms("fused-at-opset-13", encoder, STEPS, forms=[""], options={"opset": 13})
    yield from forms(
        "fused-free-length", partial(Padded, encoder), real(-3, -5, 8), Input((-3, -5), "bool", make=_padding)
    )
    yield from forms("fused-nested", partial(Padded, encoder), STEPS, PADDING)
    yield from forms("fused-nested-norm", lambda: Padded(encoder, norm=nn.LayerNorm(8)), STEPS, PADDING)
    yield from forms("fused-nested-or-not", partial(Padded, encoder), STEPS, GAPS, forms=["-scripted"])
    yield from forms("fused-padded", partial(Padded, encoder, is_nested=False), STEPS, GAPS)
    yield from forms("fused-masked", partial(Masked, encoder), real(3, 5, 8), HIDDEN)
    yield from forms("fused-causal-and-padded", partial(Causal, encoder), STEPS, PADDING)
    ids = Input(
        (-3, 5), "int64", make=lambda random, shape: np.where(_padding(random, shape), 1, random.integers(2, 9, shape))
    )
    yield from forms("fused-classifier", Reading, ids)
    yield from forms("fused-transformer", Translating, STEPS, real(-3, 4, 8), PADDING)
    # torch.export records no nested tensors, so its program does not zero the padded steps as the module would.
    exported = partial(Padded, encoder, is_nested=False)
    yield layer("fused-exported", exported, STEPS, PADDING, routes=("pt2",), finish=_without_gradients)
    yield layer("fused-kernel", partial(nn.MultiheadAttention, 8, 2), STEPS, GAPS, call=_kernel)


def _kernel(heads, x, padding):
    weights = heads.in_proj_weight, heads.in_proj_bias, heads.out_proj.weight, heads.out_proj.bias
    return torch._native_multi_head_attention(x, x, x, 8, 2, *weights, padding, True, False, 1)


def heads():
    yield from forms("heads", Heads, STEPS)
    yield from forms("heads-each", partial(Heads, averages=False), STEPS)
    yield from forms("heads-without-weights", partial(PaddedHeads, False), STEPS, GAPS)
    yield from forms("heads-padded", PaddedHeads, STEPS, GAPS)
    yield from forms("heads-masked", MaskedHeads, real(3, 5, 8), HIDDEN)
    scripted = partial(in_each_form, forms=["-scripted"])
    yield from scripted("heads-time-major", partial(Heads, batch_first=False), real(5, 3, 8))
    yield from scripted("heads-without-a-batch", Heads, real(5, 8))
    yield from scripted("heads-with-extra-keys", partial(Heads, add_bias_kv=True, add_zero_attn=True), STEPS)
    yield from scripted("heads-with-a-bias-mask", MaskedHeads, real(3, 5, 8), real(5, 5))
    yield from scripted("heads-in-training", partial(Heads, dropout=0.5), STEPS, is_training=True)
    yield from scripted("heads-across", CrossHeads, real(-3, -2, 8), STEPS, GAPS)
    yield from scripted("heads-across-sizes", partial(CrossHeads, False, kdim=6, vdim=6), STEPS, real(-3, 5, 6), GAPS)
    yield from scripted("encoder-time-major", partial(nn.TransformerEncoderLayer, 8, 2, 12), real(5, 3, 8))
    yield from scripted("decoder", partial(nn.TransformerDecoderLayer, 8, 2, 12, batch_first=True), STEPS, STEPS)


CASES = [*encoders(), *heads()]
