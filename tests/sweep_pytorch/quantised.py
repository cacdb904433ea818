"""Quantised models, made by PyTorch's own tools: dynamic, static, trained with fake quantisation, and decomposed."""

from functools import partial
from itertools import product

import numpy as np
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.nn.quantized import dynamic as dynamic_layers
from torch.ao.quantization import quantize_fx

from tests.sweep_pytorch import packed
from tests.sweep_pytorch.case import ROUTES, Input, case, in_each_form, layer, real, whole


def smooth(*shape):
    """Values like those of the calibration. Beyond them, PyTorch's own kernels saturate on many processors."""
    return real(*shape, within=(-1, 1))


ROWS, STEPS, IMAGE, VOLUME = smooth(-3, 4), smooth(-3, 4, 4), smooth(-3, 4, 6, 8), smooth(-3, 4, 4, 5, 6)
IDS = whole(-3, 5, within=(0, 8))
TRACED = [""]


def nearly(share, typical):
    """A comparison with two limits, as shares of the largest value: on the largest error, and on the mean one."""

    def compare(actual, wanted):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        errors = np.abs(actual - wanted.astype(float)) / np.abs(wanted).max()
        assert errors.max() <= share and errors.mean() <= typical, (errors.max(), errors.mean())

    return compare


# Two right kernels round a tie, as in a mean, to neighbouring steps, and a step is over 1% of the largest value.
# Dynamic layers round every activation to seven bits.
TO_A_STEP, TO_SEVEN_BITS = nearly(0.05, 0.01), nearly(0.1, 0.02)


def dynamically(config=None, dtype=torch.qint8, mapping=None):
    return lambda module, _: quantization.quantize_dynamic(module, config, dtype, mapping)


def statically(config=None, fused=(), is_trained=False, converts=True):
    """Eager quantisation of a module that has its own stubs."""

    def finish(module, draw):
        default = quantization.get_default_qat_qconfig if is_trained else quantization.get_default_qconfig
        module.qconfig = config or default("x86")
        if fused:
            fuse = quantization.fuse_modules_qat if is_trained else quantization.fuse_modules
            module = fuse(module.train(is_trained), [[f"inner.{name}" for name in fused]])
        prepare = quantization.prepare_qat if is_trained else quantization.prepare
        module = _calibrated(prepare(module.train(is_trained)), draw)
        return quantization.convert(module) if converts else module.apply(quantization.disable_observer)

    return finish


def by_fx(convert=quantize_fx.convert_fx, mapping=None):
    def finish(module, draw):
        prepared = quantize_fx.prepare_fx(module, mapping or quantization.get_default_qconfig_mapping("x86"), draw())
        return convert(_calibrated(prepared, draw))

    return finish


def _calibrated(module, draw):
    with torch.no_grad():
        for _ in range(20):
            module(*draw())
    return module.eval()


class Stubbed(nn.Module):
    def __init__(self, *makers):
        super().__init__()
        self.quantise, self.dequantise = quantization.QuantStub(), quantization.DeQuantStub()
        self.inner = nn.Sequential(*(make() for make in makers))

    def forward(self, x):
        return self.dequantise(self.inner(self.quantise(x)))


class Classifying(Stubbed):
    def forward(self, x):
        return self.dequantise(self.inner(self.quantise(x))).softmax(1)


class Joining(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.convolution, self.functional, self.join = nn.Conv2d(4, 4, 1), FloatFunctional(), join

    def forward(self, x):
        return self.join(self.functional, x, self.convolution(x))


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.second = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Hardswish())
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(16, 5))

    def forward(self, x):
        x = self.first(x)
        return self.head(torch.cat([torch.relu(x + self.second(x)), x], 1))


class Recurring(nn.Module):
    def __init__(self, kind, **settings):
        super().__init__()
        self.inner = getattr(nn, kind)(4, 3, **settings)

    def forward(self, x):
        return self.inner(x)


def _perceptron():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3, bias=False))


def dynamic():
    forms = partial(in_each_form, compare=TO_SEVEN_BITS, finish=dynamically())
    yield from forms("dynamic-linear", _perceptron, STEPS)
    by_channel = dynamically({nn.Linear: quantization.per_channel_dynamic_qconfig})
    yield from forms("dynamic-per-channel", _perceptron, ROWS, finish=by_channel, forms=TRACED)
    fused = by_fx(mapping=quantization.QConfigMapping().set_global(quantization.default_dynamic_qconfig))
    yield from forms("dynamic-fx", _perceptron, ROWS, finish=fused, forms=TRACED)
    halved = partial(in_each_form, finish=dynamically(dtype=torch.float16))
    yield from halved("dynamic-fp16-linear", _perceptron, ROWS)
    yield from halved("dynamic-fp16-lstm", partial(Recurring, "LSTM", batch_first=True), STEPS, forms=TRACED)
    for kind in ("LSTM", "GRU"):
        deep = partial(Recurring, kind, num_layers=2, bidirectional=True, batch_first=True)
        yield from forms(f"dynamic-{kind.lower()}", deep, STEPS)
        inputs, packing = (smooth(-3, 6, 4), packed.LENGTHS), partial(packed.Both, kind)
        yield from forms(f"dynamic-{kind.lower()}-packed", packing, *inputs, forms=["", "-scripted"])
    yield from forms("dynamic-lstm-time-major", partial(Recurring, "LSTM"), smooth(5, 3, 4), forms=TRACED)
    for kind in ("LSTMCell", "GRUCell", "RNNCell"):
        yield from forms(f"dynamic-{kind.lower()}", partial(Recurring, kind), ROWS, forms=["", "-scripted"])
    yield from forms("dynamic-relu-cell", partial(Recurring, "RNNCell", nonlinearity="relu"), ROWS, forms=TRACED)
    finish = dynamically({nn.Conv1d}, mapping={nn.Conv1d: dynamic_layers.Conv1d})
    yield from forms("dynamic-conv1d", lambda: nn.Sequential(nn.Conv1d(4, 6, 3)), STEPS, finish=finish, forms=TRACED)
    encoder = partial(nn.TransformerEncoderLayer, 4, 2, 8)
    yield from forms("dynamic-transformer", encoder, smooth(5, 3, 4), forms=TRACED)


def embeddings():
    def forms(name, make, *inputs, config=quantization.float_qparams_weight_only_qconfig, **settings):
        finish = dynamically({nn.Embedding: config, nn.EmbeddingBag: config})
        return in_each_form(name, partial(_Looking, make), *inputs, finish=finish, **settings)

    bag, ids = partial(nn.EmbeddingBag, 9, 4, mode="sum", include_last_offset=True), whole(9, within=(0, 8))
    bounds = Input((4,), "int64", make=lambda random, _: np.sort([0, 9, *random.choice([0, 2, 2, 5, 9], 2)]))
    four_bits = quantization.float_qparams_weight_only_qconfig_4bit
    yield from forms("quantised-embedding", partial(nn.Embedding, 9, 4), IDS, forms=["", "-frozen"])
    yield from forms("quantised-bag", bag, ids, bounds, forms=TRACED)
    yield from forms("quantised-bag-of-rows", bag, IDS, forms=TRACED)
    yield from forms("quantised-bag-of-four-bits", bag, ids, bounds, config=four_bits, forms=TRACED)


class _Looking(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.table = make()

    def forward(self, *ids):
        return self.table(*ids)


PER_TENSOR = quantization.default_qconfig
LAYERS = {
    "linear": (partial(nn.Linear, 4, 5), STEPS),
    "conv1d": (partial(nn.Conv1d, 4, 6, 2, 2, 1, groups=2), STEPS),
    "conv2d": (partial(nn.Conv2d, 4, 6, (3, 2), (1, 2), (2, 0), (2, 1), bias=False), IMAGE),
    "depthwise": (partial(nn.Conv2d, 4, 4, 3, padding=1, groups=4), IMAGE),
    "reflected": (partial(nn.Conv2d, 4, 4, 3, padding=1, padding_mode="reflect"), IMAGE),
    "conv3d": (partial(nn.Conv3d, 4, 3, 2, (1, 2, 1), (1, 0, 0)), VOLUME),
}
TRANSPOSED = {
    "1d": (partial(nn.ConvTranspose1d, 4, 3, 3, 2, 1, 1), STEPS),
    "2d": (partial(nn.ConvTranspose2d, 4, 6, (3, 2), (2, 1), (1, 0), (1, 0), groups=2), IMAGE),
    "3d": (partial(nn.ConvTranspose3d, 4, 2, 2, 2), VOLUME),
}
OTHERS = {
    **{kind.lower(): getattr(nn, kind) for kind in ("ELU", "Hardsigmoid", "Hardswish", "Hardtanh", "ReLU6")},
    **{kind.lower(): getattr(nn, kind) for kind in ("Dropout", "Flatten", "Sigmoid", "Tanh")},
    "leaky_relu": partial(nn.LeakyReLU, 0.3),
    "relu-in-place": partial(nn.ReLU, True),
    "batch_norm": partial(nn.BatchNorm2d, 4),
    "group_norm": partial(nn.GroupNorm, 2, 4),
    "instance_norm": partial(nn.InstanceNorm2d, 4, affine=True),
    "layer_norm": partial(nn.LayerNorm, 8),
    "max-pool": partial(nn.MaxPool2d, 3, 2, 1),
    "avg-pool": partial(nn.AvgPool2d, 2),
    "adaptive-pool": partial(nn.AdaptiveAvgPool2d, (2, 1)),
    "nearest": partial(nn.Upsample, scale_factor=2),
    "bilinear": partial(nn.Upsample, scale_factor=2, mode="bilinear"),
    "padded": partial(nn.ConstantPad2d, 1, 0.5),
    "mean": partial(Applying, lambda x: x.mean([2, 3])),
    "shuffled": partial(Applying, lambda x: torch.cat(x.chunk(2, 1)[::-1], 1).transpose(1, 2).contiguous()),
    "add": partial(Joining, lambda join, x, y: join.add(x, y)),
    "add-relu": partial(Joining, lambda join, x, y: join.add_relu(x, y)),
    "add-scalar": partial(Joining, lambda join, _, y: join.add_scalar(y, 0.73)),
    "mul": partial(Joining, lambda join, x, y: join.mul(x, y)),
    "mul-scalar": partial(Joining, lambda join, _, y: join.mul_scalar(y, -0.3)),
    "cat": partial(Joining, lambda join, x, y: join.cat([x, y], 1)),
    "matmul": partial(Joining, lambda join, x, y: join.matmul(x, y.transpose(2, 3))),
}


def static():
    forms = partial(in_each_form, compare=TO_A_STEP, finish=statically(), forms=TRACED)
    for (name, (make, shape)), config in product(LAYERS.items(), (None, PER_TENSOR)):
        ending = "-per-tensor" * bool(config)
        yield from forms(f"static-{name}{ending}", partial(Stubbed, make), shape, finish=statically(config))
    for name, (make, shape) in TRANSPOSED.items():
        yield from forms(f"static-transposed-{name}", partial(Stubbed, make), shape, finish=statically(PER_TENSOR))
    for name, make in OTHERS.items():
        yield from forms(f"static-{name}", partial(Stubbed, make), IMAGE)
    yield from forms("static-prelu", partial(Stubbed, nn.PReLU), IMAGE, finish=statically(PER_TENSOR))
    block = partial(nn.Conv2d, 4, 4, 3), partial(nn.BatchNorm2d, 4), nn.ReLU, nn.Flatten, partial(nn.Linear, 96, 5)
    everywhere = partial(in_each_form, compare=TO_A_STEP)
    yield from everywhere("static-fused", partial(Stubbed, *block), IMAGE, finish=statically(fused="012"))
    yield from everywhere("static-softmax", partial(Classifying, *block), IMAGE, finish=statically(fused="01"))
    yield from everywhere("static-fx", Residual, IMAGE, finish=by_fx())
    yield from forms("static-fx-free-size", Residual, smooth(-3, 4, -6, -8), finish=by_fx())
    yield from forms("static-fx-reference", Residual, IMAGE, finish=by_fx(quantize_fx.convert_to_reference_fx))
    yield from forms("static-fx-linear-relu", _perceptron, ROWS, finish=by_fx())
    yield from forms("static-trained", partial(Stubbed, *block), IMAGE, finish=statically(None, "012", is_trained=True))
    integers = partial(Applying, lambda x: torch.quantize_per_tensor(x, 0.01, 100, torch.quint8).int_repr())
    yield from forms("static-integers", integers, IMAGE, finish=None)
    yield from forms("static-norm-relu", partial(Stubbed, *block[1:3]), IMAGE, finish=statically(fused="01"))


def _symmetric(observer=quantization.MovingAverageMinMaxObserver, **settings):
    limits = {"quant_min": -127, "quant_max": 127, "dtype": torch.qint8, "qscheme": torch.per_tensor_symmetric}
    return quantization.FakeQuantize.with_args(observer=observer, **limits | settings)


SYMMETRIC = quantization.QConfig(
    _symmetric(quant_min=-128),
    _symmetric(quantization.MovingAveragePerChannelMinMaxObserver, qscheme=torch.per_channel_symmetric),
)


def fake():
    block = partial(Stubbed, partial(nn.Conv2d, 4, 4, 3), nn.ReLU, nn.Flatten, partial(nn.Linear, 96, 5))
    configs = {"fused": None, "plain": quantization.get_default_qat_qconfig("x86", 0), "symmetric": SYMMETRIC}
    for name, config in configs.items():
        finish = statically(config, "01", is_trained=True, converts=False)
        routes = ROUTES if name == "fused" else ROUTES[:1]
        yield layer(f"fake-{name}", block, IMAGE, finish=finish, compare=TO_A_STEP, routes=routes)
    scales, zeros = torch.tensor([0.01, 0.02, 0.003, 0.1]), torch.tensor([0, 3, -2, 1], dtype=torch.int32)
    for least, most in ((0, 255), (-128, 127), (0, 15), (-8, 7), (-32768, 32767)):
        whole_tensor = partial(_fake_quantised, scale=0.013, zero=5, limits=(least, most))
        yield case(f"fake-from-{least}-to-{most}", whole_tensor, IMAGE, compare=TO_A_STEP)
    for name, function in {
        "per-channel": lambda x: torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -100, 100),
        "by-tensors": lambda x: torch.fake_quantize_per_tensor_affine(x, scales[1:2], zeros[1:2], 0, 127),
        "learnable": lambda x: torch._fake_quantize_learnable_per_tensor_affine(
            x, scales[:1], scales[:1] + 9.6, 0, 255
        ),
    }.items():
        yield case(f"fake-{name}", function, IMAGE, compare=TO_A_STEP)


def _fake_quantised(x, scale, zero, limits):
    return torch.fake_quantize_per_tensor_affine(x, scale, zero, *limits)


def decomposed():
    convert = quantize_fx._convert_to_reference_decomposed_fx
    mappings = {
        "x86": None,
        "per-tensor": quantization.get_default_qconfig_mapping("qnnpack"),
        "dynamic": quantization.QConfigMapping().set_object_type(nn.Linear, quantization.default_dynamic_qconfig),
    }
    for name, mapping in mappings.items():
        yield layer(
            f"decomposed-{name}", Residual, IMAGE, finish=by_fx(convert, mapping), compare=TO_A_STEP, routes=("pt2",)
        )
    yield layer("decomposed-traced", Residual, IMAGE, finish=by_fx(convert), compare=TO_A_STEP, routes=ROUTES[:1])


CASES = [*dynamic(), *embeddings(), *static(), *fake(), *decomposed()]
