"""Fourier transforms, complex tensors and audio front ends."""

from functools import partial
from itertools import product

import torch
from torch import fft, nn
from torch.nn import functional

from tests.sweep_pytorch.case import Input, case, layer, real

FIXED, FREE = real(-3, 200, within=(-1, 1)), real(-3, -200, within=(-1, 1))
LENGTHS = {"fixed": FIXED, "free": FREE}
BLOCK, FREE_BLOCK = real(-3, 4, 6, within=(-2, 2)), real(-3, -5, -6, within=(-2, 2))


def parts(z):
    return (z.real + 0, z.imag + 0) if z.is_complex() else z


def on_complex(name, function, shape=BLOCK, **settings):
    return case(name, lambda x, y: parts(function(torch.complex(x, y))), shape, shape, **settings)


def transforms():
    for kind, count in product(("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"), ("", "2", "n")):
        function, takes_reals = getattr(fft, kind + count), kind in ("rfft", "ihfft")
        sized = {"s": (7, 4), "dim": (2, 1)} if count else {"n": 9, "dim": 1}
        for name, settings, shape in (
            ("ortho", {"norm": "ortho"} | ({"dim": (1, 2)} if count == "n" else {}), BLOCK),
            ("forward", {"norm": "forward", **sized}, BLOCK),
            ("free", {"dim": (1, 2)} if count == "n" else {}, FREE_BLOCK),
        ):
            name, transform = f"{kind}{count}-{name}", partial(function, **settings)
            yield (
                case(name, lambda x, f=transform: parts(f(x)), shape)
                if takes_reals
                else on_complex(name, transform, shape)
            )
    yield case("rfft-to-2048", lambda x: parts(fft.rfft(x, 2048)), FREE)
    yield case("fftn-of-everything", lambda x: parts(fft.fftn(x)), real(3, 4, 5))
    yield case("fftn-of-own-sizes", lambda x: parts(fft.fftn(x, (-1, 8))), BLOCK)
    yield case("rfft-of-doubles", lambda x: fft.irfft(fft.rfft(x) * 1j), Input((-3, 12), "float64"), tolerance=1e-10)
    yield case("rfft-of-integers", lambda x: fft.rfft(x).abs(), Input((-3, 12), "int64", (-3, 3)))
    yield case("rfft-angle", lambda x: fft.rfft(x).angle(), real(-3, 12, within=(-1, 1)))
    yield case("fnet", lambda x: fft.fft(fft.fft(x, dim=-1), dim=-2).real + x, real(-3, -5, 8))
    for kind, sound in LENGTHS.items():
        yield case(f"fft-convolution-{kind}", _fft_convolution, sound, tolerance=1e-3)
        yield case(f"hilbert-{kind}", _envelope, sound)
    for kind, shape in (("fixed", real(3, 5, 6)), ("free", real(3, -5, -6))):
        yield on_complex(f"fftshift-{kind}", lambda z: fft.fftshift(z) + fft.fftshift(z, 1) * 2, shape)
        yield on_complex(f"ifftshift-{kind}", lambda z: fft.ifftshift(z) + fft.ifftshift(z, 1) * 2, shape)
    yield on_complex("fft-decomposed", lambda z: fft.irfft2(fft.rfft2(fft.ifft(z, 8).real)), is_decomposed=True)


def _fft_convolution(x):
    length = 2 * x.shape[-1]
    return fft.irfft(fft.rfft(x, length) * fft.rfft(x.tanh(), length).conj(), length)[..., : x.shape[-1]]


def _envelope(x):
    return fft.ifft(fft.fft(x) * (1 + fft.fftfreq(x.shape[-1]).sign())).abs()


def _written(z):
    result = torch.zeros(z.size(0), 5, 6, dtype=torch.cfloat)
    result[:, :2, 1:4] = z[:, 2:, :3] * 1j
    result[:, -1] += z[:, 0]
    return result


def _in_place(z):
    z = z * 2
    z *= z.flip(1)
    z /= 3
    z[..., 0] = 1
    return z


def arithmetic():
    functions = {
        "product": lambda z: z * z.flip(1) * (2 - 1j),
        "sums": lambda z: 1j - z + z.real - torch.add(z, z.flip(2), alpha=3) + 2,
        "quotient": lambda z: z / (z.flip(1) + 5) + 2 / (z + 4j) + z / (z.abs() + 1),
        "abs": lambda z: z.abs() ** 2,
        "angle": torch.angle,
        "conj": lambda z: z * z.flip(1).conj() + z.conj_physical() + z.real.conj().relu(),
        "exp": lambda z: torch.exp(1j * z.real) + z.exp(),
        "log": torch.log,
        "sqrt": lambda z: z.sqrt() + z.real.to(torch.complex64).sqrt(),
        "powers": lambda z: z**2 + z.square() + z**0.3,
        "sgn": torch.sgn,
        "polar": lambda z: torch.polar(z.abs() ** 0.3, z.angle()),
        "as-real": lambda z: torch.view_as_complex(torch.view_as_real(z).tanh()),
        "mask": lambda z: z * (z.abs() > 1) + z * z.real.sigmoid(),
        "chosen": lambda z: torch.where(z.abs() > 1, z, 0) + z.masked_fill(z.real > 0, 2),
        "slices": lambda z: z[:, 1:, None, ::2][..., 1],
        "joined": lambda z: torch.cat([z, torch.zeros_like(z), z.real, torch.ones_like(z)], 1),
        "stacked": lambda z: torch.stack(z.unbind(1)[::-1], -1),
        "chunks": lambda z: torch.sub(*z.chunk(2, -1)),
        "padded": lambda z: functional.pad(z, (1, 2, 0, 1)),
        "rearranged": lambda z: z.permute(0, 2, 1).reshape(-1, 3, 8).repeat(1, 2, 1).roll(1, 2).flatten(1),
        "indexed": lambda z: z[:, [3, 0, 0]].index_select(2, torch.tensor([1, 1, 4])),
        "reduced": lambda z: z.sum(1) + z.mean(1) + z.cumsum(1)[:, 2],
        "norm": lambda z: z.norm(dim=-1) + torch.linalg.vector_norm(z, 1, dim=-1),
        "matmul": lambda z: z @ z.mH + torch.bmm(z, z.transpose(1, 2)),
        "einsum": lambda z: torch.einsum("bix,bjx->bij", z, z.conj()),
        "casts": lambda z: (z.to(torch.complex128) * 1j).to(torch.complex64) + z.real.type_as(z) + z.float(),
        "written": _written,
        "in-place": _in_place,
    }
    for name, function in functions.items():
        yield on_complex(f"complex-{name}", function)
    yield on_complex("complex-written-decomposed", _written, is_decomposed=True)
    yield case("complex-from-a-number", lambda x: (torch.exp(1j * x) + x).abs(), BLOCK)
    yield on_complex("complex-variance", lambda z: z.var(1))
    yield layer("complex-linear", partial(nn.Linear, 4, 3, dtype=torch.cfloat), BLOCK, call=_on_spectra)
    yield layer("complex-conv", partial(nn.Conv1d, 4, 3, 2, dtype=torch.cfloat), BLOCK, call=_on_spectra)
    yield layer("transform-of-weights", partial(nn.Linear, 6, 4), BLOCK, call=_filtered)
    yield layer("rotary-embedding", Rotary, real(-3, -5, 2, 8))
    for is_scripted in (False, True):
        yield layer(f"spectral-layer{'-scripted' * is_scripted}", Spectral, real(-3, 2, 8, 8), is_scripted=is_scripted)


def _on_spectra(module, x):
    return parts(module(fft.rfft(x)))


def _filtered(module, x):
    filters = fft.rfft(module.weight) * torch.view_as_complex(module.weight[:, :2].contiguous())
    return fft.irfft(fft.rfft(x) * filters)


class Rotary(nn.Module):
    """Rotary position embeddings, from a complex buffer."""

    def __init__(self):
        super().__init__()
        angles = torch.outer(torch.arange(64.0), 0.5 ** torch.arange(4.0))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles), persistent=False)

    def forward(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * self.turns[: x.shape[1], None]).flatten(3).type_as(x)


class Spectral(nn.Module):
    """A layer of a Fourier neural operator, which has complex weights."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(2, 3, 3, 3, dtype=torch.cfloat))

    def forward(self, x):
        spectrum = torch.fft.rfft2(x)
        mixed = torch.zeros(x.size(0), 3, x.size(-2), x.size(-1) // 2 + 1, dtype=torch.cfloat)
        mixed[:, :, :3, :3] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :3, :3], self.weights)
        return torch.fft.irfft2(mixed, s=(x.size(-2), x.size(-1)))


def _spectra(x, length=32, **settings):
    window = torch.hann_window(settings.get("win_length", length), dtype=x.dtype)
    return torch.stft(x, length, **{"window": window, "return_complex": True} | settings)


def _restored(x, length=32, wanted=None, **settings):
    settings = {"window": torch.hamming_window(settings.get("win_length", length))} | settings
    spectra = _spectra(x, length, **settings)
    return torch.istft(spectra * spectra.abs().sigmoid(), length, length=wanted and wanted(x), **settings)


def short_time():
    settings = {
        "plain": {},
        "uncentred": {"center": False, "hop_length": 10},
        "narrow-window": {"win_length": 21, "hop_length": 7, "normalized": True},
        "no-window": {"window": None, "win_length": 20},
        "two-sided": {"onesided": False, "length": 16, "hop_length": 5},
        "long": {"length": 1536, "hop_length": 441, "pad_mode": "constant"},
    }
    for (name, own), (kind, sound) in product(settings.items(), LENGTHS.items()):
        yield case(f"stft-{name}-{kind}", lambda x, own=own: parts(_spectra(x, **own)), sound)
        if name != "long":
            yield case(f"istft-{name}-{kind}", partial(_restored, **own), sound)
    for kind, sound in LENGTHS.items():
        yield case(f"istft-to-its-length-{kind}", partial(_restored, wanted=lambda x: x.shape[-1]), sound)
        yield case(f"istft-to-220-{kind}", partial(_restored, wanted=lambda _: 220), sound)
        yield case(f"whisper-{kind}", _whisper, sound)
        yield case(f"frames-{kind}", lambda x: fft.rfft(x.unfold(1, 25, 10), 32).abs(), sound)
        yield layer(f"mfcc-{kind}", Cepstrum, sound, tolerance=1e-3)
        yield layer(f"mfcc-scripted-{kind}", Cepstrum, sound, is_scripted=True, tolerance=1e-3)
        yield layer(f"denoiser-scripted-{kind}", Denoiser, sound, is_scripted=True)
    for mode in ("replicate", "circular"):
        yield case(f"stft-{mode}", lambda x, mode=mode: _spectra(x, pad_mode=mode).abs(), FIXED)
    yield case("istft-of-an-odd-length", partial(_restored, length=15, hop_length=4), FIXED)
    yield case("stft-as-real", partial(_spectra, return_complex=False), FREE)
    yield case("stft-with-gaps", lambda x: _spectra(x, 16, hop_length=25).abs(), FREE)
    yield case("stft-aligned", lambda x: _spectra(x, win_length=20, center=False, align_to_window=True).abs(), FIXED)
    yield case("stft-of-one-sound", _restored, real(200, within=(-1, 1)))
    yield case("stft-of-a-batch-of-one", _restored, real(1, 200, within=(-1, 1)))
    yield case("stft-of-doubles", lambda x: _spectra(x).abs(), Input((-3, 100), "float64"), tolerance=1e-10)
    yield case("stft-decomposed", lambda x: _spectra(x).abs(), FREE, is_decomposed=True)
    yield case("istft-decomposed", _restored, FIXED, is_decomposed=True)
    yield on_complex("stft-of-complex", lambda z: torch.istft(torch.stft(z, 16), 16, return_complex=True), FIXED)
    yield case("frames-of-a-middle-axis", lambda x: x.unfold(1, 3, 2), FREE_BLOCK)
    for name, is_periodic in product(("hann", "hamming", "blackman", "bartlett", "kaiser"), (False, True)):
        window = getattr(torch, f"{name}_window")
        for kind, sound in LENGTHS.items():
            own = f"{name}-window-{'periodic' if is_periodic else 'symmetric'}-{kind}"
            yield case(own, lambda x, f=window, p=is_periodic: x * f(x.shape[1], p), sound)
    yield case("hamming-window-of-other-weights", lambda x: x * torch.hamming_window(x.shape[1], True, 0.6, 0.4), FREE)
    yield case("rfftfreq", lambda x: fft.rfft(x).abs() * fft.rfftfreq(x.shape[1], 0.5), FREE)


def _whisper(x):
    powers = _spectra(x, 40, hop_length=16)[..., :-1].abs() ** 2
    levels = torch.clamp(torch.linspace(0, 1, 8 * 21).view(8, 21) @ powers, min=1e-10).log10()
    return (torch.maximum(levels, levels.amax((1, 2), keepdim=True) - 8) + 4) / 4


class Cepstrum(nn.Module):
    """MFCCs, by the operators that torchaudio's transforms use."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(30), persistent=False)
        self.register_buffer("filters", torch.rand(17, 8), persistent=False)
        self.register_buffer("cosines", torch.randn(8, 5), persistent=False)

    def forward(self, x):
        shape = x.size()
        spectra = torch.stft(x.reshape(-1, shape[-1]), 32, 15, 30, self.window, True, "reflect", False, True, True)
        spectra = spectra.reshape(shape[:-1] + spectra.shape[-2:])
        spectra /= self.window.pow(2.0).sum().sqrt()
        energies = torch.matmul(spectra.abs().pow(2.0).transpose(-1, -2), self.filters)
        return torch.matmul(10 * torch.log10(torch.clamp(energies, min=1e-10)), self.cosines).transpose(-1, -2)


class Denoiser(nn.Module):
    """A complex mask on a spectrum, with a window that is made at run time."""

    def __init__(self):
        super().__init__()
        self.mask = nn.Conv1d(17, 34, 1)

    def forward(self, x):
        window = torch.hann_window(32, device=x.device)
        spectra = torch.stft(x, 32, 8, window=window, return_complex=True)
        real, imaginary = self.mask(spectra.abs()).tanh().chunk(2, 1)
        mask = real + 1j * imaginary
        if not mask.is_complex():
            raise ValueError("The mask must be complex.")
        return torch.istft(spectra * mask, 32, 8, window=window, length=x.size(-1))


CASES = [*transforms(), *arithmetic(), *short_time()]
