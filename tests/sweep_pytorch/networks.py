"""Small networks as people write them, in which our repairs meet one another."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

from tests.sweep_pytorch.case import Input, case, edgy, layer, real, whole

IMAGE = real(-3, 4, 8, 12)
SEQUENCE = real(-3, 6, 4)
LENGTHS = whole(-3, within=(0, 6))
GAPS = Input((-3, 6, 4), make=lambda random, shape: random.choice([float("nan"), -1, 0, 2.5, -999], shape))


def _pyramid(convolution, x):
    return x + functional.interpolate(convolution(x), x.shape[2:])


def _shifted_windows(x):
    batch, channels, height, width = x.shape
    windows = x.roll((-1, -1), (2, 3)).view(batch, channels, height // 4, 4, width // 4, 4)
    return windows.permute(0, 2, 4, 1, 3, 5).reshape(batch, -1, channels * 16).softmax(-1)


def _temporal_shift(x):
    y = torch.zeros_like(x)
    y[:, :-1, :1] = x[:, 1:, :1]
    y[:, 1:, 1:2] = x[:, :-1, 1:2]
    y[:, :, 2:] = x[:, :, 2:]
    return y


def _positions(x):
    angles = torch.arange(x.shape[1])[:, None] * torch.tensor([1.0, 0.01])
    table = torch.zeros(x.shape[1], 4)
    table[:, 0::2] = angles.sin()
    table[:, 1::2] = angles.cos()
    return x + table


def _attend_by_lengths(x, lengths):
    keep = torch.arange(6) < lengths[:, None]
    return functional.scaled_dot_product_attention(x, x, x, keep[:, None])


def _attend_by_hand(x, lengths):
    hidden = torch.arange(6) >= lengths[:, None]
    return (x @ x.transpose(1, 2)).masked_fill(hidden[:, None], -torch.inf).softmax(-1).nan_to_num() @ x


def _encode_padded(encoder, x, lengths):
    return encoder(x, src_key_padding_mask=torch.arange(6) >= lengths[:, None])


def _impute(x):
    y = x.clone()
    y[y.isnan()] = 0
    y[..., 1][y[..., 1] == -999] = 1
    return y


def _fill_the_diagonal(x):
    scores = x @ x.transpose(1, 2)
    scores.view(-1, 36)[:, ::7] = -1e4
    return scores.amax(-1)


def _write_through_the_transposed(x):
    y = x * 2
    y.mT.clamp_(min=-1000)
    return y


def _activate_a_part(x):
    y = x * 2
    functional.hardtanh(y[..., :2], -1000, 1000, inplace=True)
    return y


def _write_to_out(x):
    y = x * 2
    torch.clamp(x[:, 1], min=-500, out=y[:, 0])
    return y


class WritingAfterEinsum(nn.Module):
    """The write's result is used, since otherwise TorchScript itself drops the write as dead code."""

    def forward(self, x):
        y = x * 2
        return torch.einsum("bij->bji", y).clamp_(min=-1000), y + 1


def _write_through_atleast_3d(x):
    y = x * 2
    torch.atleast_3d(y).clamp_(min=-1000)
    return y


def _hours(stamps):
    return torch.stack([stamps // 3_600_000 % 24, torch.div(stamps, 86_400_000, rounding_mode="trunc") % 7], -1)


def _spectrally_normalised():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))


CASES = [
    layer("net-pyramid", partial(nn.Conv2d, 4, 4, 3, 3), IMAGE, call=_pyramid),
    case("net-shifted-windows", _shifted_windows, IMAGE),
    case("net-temporal-shift", _temporal_shift, SEQUENCE),
    case("net-positions", _positions, real(-3, -6, 4)),
    case("net-attention-by-lengths", _attend_by_lengths, SEQUENCE, LENGTHS),
    case("net-attention-by-hand", _attend_by_hand, SEQUENCE, LENGTHS),
    layer(
        "net-padded-encoder",
        partial(nn.TransformerEncoderLayer, 4, 1, 8, batch_first=True),
        *(SEQUENCE, LENGTHS),
        call=_encode_padded,
        is_training=True,
    ),
    case("net-imputation", _impute, GAPS),
    case("net-diagonal", _fill_the_diagonal, SEQUENCE),
    *(
        case(f"net{function.__name__.replace('_', '-')}", function, edgy(-3, 6, 4))
        for function in (
            *(_write_through_the_transposed, _activate_a_part, _write_to_out),
            _write_through_atleast_3d,
        )
    ),
    layer("net-write-after-einsum", WritingAfterEinsum, edgy(-3, 6, 4), is_scripted=True),
    case("net-timestamps", _hours, whole(-3, 2, within=(-2e12, 2e12))),
    case("net-wrapped-angle", lambda x: (x + torch.pi) % (2 * torch.pi) - torch.pi, edgy(-3, 6)),
    layer("net-spectral-norm", _spectrally_normalised, SEQUENCE),
    layer("net-lstm-dropout", partial(nn.LSTM, 4, 3, 2, dropout=0.5), real(5, 2, 4), is_training=True),
    layer("net-batch-norm-3d", partial(nn.BatchNorm3d, 2), real(-3, 2, 3, 4, 5), is_training=True),
]
