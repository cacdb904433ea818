"""Fourier transforms, complex tensors and audio front ends."""

from functools import partial

import numpy as np
import tensorflow as tf

from tests.sweep.case import Input, case, real, weights, whole

signal = tf.signal
FIXED, FREE = real(-2, 400, within=(-1, 1)), real(-2, -400, within=(-1, 1))
LENGTHS = {"fixed": FIXED, "free": FREE}
GROWTHS = (0, 1, 15, 170)
ROWS, BLOCK = real(-2, 12, within=(-1, 1)), real(-2, 4, 6, within=(-2, 2))


def parts(z):
    return [tf.math.real(z), tf.math.imag(z)] if z.dtype.is_complex else z


def on_complex(name, function, shape=BLOCK, **settings):
    return case(name, lambda x, y: parts(function(tf.complex(x, y))), shape, shape, **settings)


def on_sound(name, function, **settings):
    for kind, sound in LENGTHS.items():
        yield case(f"{name}-{kind}", lambda x: parts(function(x)), sound, growths=GROWTHS, **settings)


def _turns(*shape):
    return tf.constant(np.exp(3j * weights(*shape)).astype(np.complex64))


def transforms():
    for size in (1, 2, 7, 16, 1200, 1031, 2053):
        row = real(-2, size, within=(-0.3, 0.3))
        yield case(f"rfft-of-{size}", lambda x: parts(signal.rfft(x)), row)
        yield on_complex(f"fft-of-{size}", signal.fft, row)
        yield on_complex(f"ifft-of-{size}", signal.ifft, row)
    for length in (4, 5, 10, 11, 16, 1100, 1125):
        yield case(f"rfft-to-{length}", lambda x, n=length: parts(signal.rfft(x, [n])), real(-2, 3, 10, within=(-1, 1)))
        yield on_complex(f"irfft-to-{length}", partial(signal.irfft, fft_length=[length]))
    for name in ("fft2d", "ifft2d", "fft3d", "ifft3d", "irfft", "irfft2d", "irfft3d"):
        yield on_complex(name, getattr(signal, name), real(-2, 3, 4, 5, within=(-1, 1)))
    for name in ("fft", "ifft", "fft2d", "irfft", "irfft2d"):
        yield on_complex(f"{name}-free", getattr(signal, name), real(-2, -5, -6, within=(-1, 1)))
    for name, function in (("rfft", signal.rfft), ("rfft2d", signal.rfft2d), ("rfft3d", signal.rfft3d)):
        for kind, sizes in (("fixed", (3, 4, 5)), ("free", (-3, -4, -5))):
            yield case(f"{name}-{kind}", lambda x, f=function: parts(f(x)), real(-2, *sizes))
    for lengths in ([3, 4], [8, 9], [1, 8], [6, 3], [2, 4], [8, 16]):
        name = "x".join(map(str, lengths))
        yield case(f"rfft2d-to-{name}", lambda x, n=lengths: parts(signal.rfft2d(x, n)), BLOCK)
        yield on_complex(f"irfft2d-to-{name}", partial(signal.irfft2d, fft_length=lengths))
    yield case("rfft-of-a-vector", lambda x: parts(signal.rfft(x)), real(12))
    yield case("rfft-of-a-free-vector", lambda x: parts(signal.rfft(x)), real(-12))
    yield case("rfft-from-a-free-size", lambda x: parts(signal.rfft(x, [8])), real(-2, -6))
    yield case("rfft-of-doubles", lambda x: parts(signal.rfft(x)), Input((-2, 12), "float64"), tolerance=1e-10)
    yield case("rfft-opset11", lambda x: parts(signal.rfft(x, [1100])), real(-2, -9), options={"opset": 11})
    yield case("rfft-free-opset21", lambda x: parts(signal.rfft(x)), real(-2, -9), options={"opset": 21})
    yield case("rfft-angle", lambda x: tf.math.angle(signal.rfft(x)), ROWS)
    yield case("rfft-angle-in-two-steps", lambda x: tf.math.angle(signal.rfft(x, [2048])[:, ::256]), ROWS)
    yield case("fft-of-a-cast", lambda x: tf.cast(signal.fft2d(tf.cast(x, tf.complex64)), tf.float32), BLOCK)
    yield case("fft-convolution", _fft_convolution, real(-2, -20))
    for axes in (None, -1, (1, 2)):
        for name in ("fftshift", "ifftshift"):
            shift = partial(getattr(signal, name), axes=axes)
            yield on_complex(f"{name}-{axes}".replace(" ", ""), shift, real(-2, -5, 6))
    yield case("roll-by-input", lambda x, n: tf.roll(x, n, [1, -1]), real(-2, -5, 6), whole(2))
    for kind in (1, 2, 3, 4):
        for norm in (None, "ortho")[: 1 + (kind > 1)]:
            yield case(f"dct{kind}-{norm}", partial(signal.dct, type=kind, norm=norm), BLOCK)
        yield case(f"idct{kind}", partial(signal.idct, type=kind), BLOCK)
    yield case("dct-free", signal.dct, real(-2, -9))
    yield case("dct-to-9", partial(signal.dct, n=9), BLOCK)


def _fft_convolution(x):
    length = [tf.shape(x)[1] + 4]
    return signal.irfft(signal.rfft(x, length) * signal.rfft(weights(5), length), length)


def arithmetic():
    functions = {
        "product": lambda z: z * z[:, ::-1] * (2 - 1j),
        "sums": lambda z: 1j - z + tf.add_n([z, -z[:, ::-1], z]) + _turns(6),
        "quotient": lambda z: z / (z[:, ::-1] + 5) + 2 / (z + 4j) + tf.math.reciprocal(z - 3),
        "by-a-real": lambda z: z / tf.cast(tf.abs(z) + 1, z.dtype) * tf.cast(weights(6), z.dtype),
        "divide-no-nan": lambda z: tf.math.divide_no_nan(z, tf.complex(tf.round(tf.math.real(z)), 0.0)),
        "abs": tf.abs,
        "angle": tf.math.angle,
        "conj": lambda z: z * tf.math.conj(z[:, ::-1]),
        "exp": tf.exp,
        "log": tf.math.log,
        "sqrt": tf.sqrt,
        "square": tf.square,
        "powers": lambda z: z**2 + z**0.3 + z ** (1 + 0.5j),
        "sine": lambda z: tf.sin(z) + 2 * tf.cos(z),
        "sign": tf.sign,
        "polar": lambda z: tf.cast(tf.abs(z) ** 0.3, z.dtype) * tf.exp(1j * tf.cast(tf.math.angle(z), z.dtype)),
        "broadcast-parts": lambda z: tf.complex(tf.math.real(z)[:, :1], tf.math.imag(z)[..., :1])[:, 2:, 1:],
        "slices": lambda z: z[:, 1:, None, ::2][..., 1],
        "joined": lambda z: tf.concat([z, tf.zeros_like(z), tf.ones_like(z), tf.cast(tf.abs(z), z.dtype)], 1),
        "stacked": lambda z: tf.stack(tf.unstack(z, axis=1)[::-1], -1),
        "split": lambda z: tf.subtract(*tf.split(z, 2, -1)),
        "padded": lambda z: tf.pad(tf.pad(z, [[0, 0], [1, 2], [0, 1]]), [[0, 0], [0, 0], [2, 2]], "REFLECT"),
        "rearranged": lambda z: tf.tile(tf.reshape(tf.transpose(z, [0, 2, 1]), [-1, 3, 8]), [1, 2, 1]),
        "gathered": lambda z: tf.gather(z, [3, 0, 0], axis=2),
        "chosen": lambda z: tf.where(tf.abs(z) > 1, z, 1j * tf.ones_like(z)),
        "filled": lambda z: z + tf.zeros(tf.shape(z), z.dtype) + tf.fill(tf.shape(z), tf.constant(2j, z.dtype)),
        "reduced": lambda z: tf.reduce_sum(z, 1) + tf.reduce_mean(z, 1) + tf.cumsum(z, 1)[:, 2],
        "compared": lambda z: tf.where(tf.equal(z, tf.math.conj(z)) | ~tf.not_equal(z, z[:, ::-1]), z, 2 * z),
        "norm": lambda z: tf.norm(z, axis=-1),
        "matmul": lambda z: z @ _turns(6, 3),
        "matmul-adjoint": lambda z: tf.matmul(z, z, adjoint_b=True),
        "adjoint": tf.linalg.adjoint,
        "einsum": lambda z: tf.einsum("bix,iox->box", z, _turns(4, 3, 6)),
        "widened": lambda z: tf.cast(tf.cast(z, tf.complex128) * 1j, tf.complex64),
        "in-a-branch": lambda z: tf.cond(tf.math.real(z)[0, 0, 0] > 0, lambda: signal.fft(z), lambda: z * 1j),
        "in-a-map": lambda z: tf.map_fn(signal.ifft, z),
        "in-a-loop": lambda z: tf.while_loop(
            lambda i, _: i < 3, lambda i, y: (i + 1, signal.ifft(y) + z), (0, tf.zeros_like(z))
        )[1],
    }
    for name, function in functions.items():
        yield on_complex(f"complex-{name}", function)
    for name in ("in-a-branch", "in-a-map", "in-a-loop"):
        yield on_complex(f"complex-{name}-v1", functions[name], old_control_flow=True)
    yield on_complex("complex-tanh", tf.tanh, refused="Tanh")


def _log_mel(x):
    energies = tf.abs(signal.stft(x, 100, 40, 128))
    return tf.math.log(tf.tensordot(energies, signal.linear_to_mel_weight_matrix(12, 65, 8000), 1) + 1e-3)


def _denoised(x, length, step, fft_length=None):
    spectrum = signal.stft(x, length, step, fft_length, pad_end=True)
    masked = spectrum * tf.cast(tf.sigmoid(tf.abs(spectrum) - 1), tf.complex64)
    restored = signal.inverse_stft(masked, length, step, fft_length, signal.inverse_stft_window_fn(step))
    return restored[..., : tf.shape(x)[-1]]


def front_ends():
    for length, step, fft_length in ((64, 16, None), (50, 21, None), (40, 50, 40), (48, 16, 33), (300, 75, 2048)):
        stft = partial(signal.stft, frame_length=length, frame_step=step, fft_length=fft_length)
        yield from on_sound(f"stft-{length}-{step}-{fft_length}", stft)
    yield from on_sound("stft-padded", partial(signal.stft, frame_length=64, frame_step=24, pad_end=True))
    for name in ("hamming_window", "kaiser_window", "vorbis_window", "kaiser_bessel_derived_window"):
        stft = partial(signal.stft, frame_length=32, frame_step=16, window_fn=getattr(signal, name))
        yield case(f"stft-{name}", lambda x, f=stft: tf.abs(f(x)), FREE)
    yield case("stft-of-one-sound", lambda x: tf.abs(signal.stft(x, 32, 8, window_fn=None)), real(-100, within=(-1, 1)))
    yield case("stft-of-channels", lambda x: tf.abs(signal.stft(x, 32, 8)), real(-2, 2, -100, within=(-1, 1)))
    yield case("stft-of-a-batch-of-one", lambda x: tf.abs(signal.stft(x, 32, 8)), real(1, 100, within=(-1, 1)))
    yield from on_sound("stft-in-a-map", lambda x: tf.map_fn(_log_mel, x))
    yield from on_sound("stft-in-a-branch", lambda x: tf.cond(x[0, 0] > 0, lambda: _log_mel(x), lambda: -_log_mel(x)))
    for length, step, fft_length in ((64, 16, None), (50, 20, None), (48, 21, 48), (300, 75, 2048)):
        yield from on_sound(
            f"istft-{length}-{step}", partial(_denoised, length=length, step=step, fft_length=fft_length)
        )
    yield from on_sound("log-mel", _log_mel)
    yield from on_sound("mfcc", lambda x: signal.mfccs_from_log_mel_spectrograms(_log_mel(x))[..., :5])
    yield from on_sound("mdct", lambda x: signal.inverse_mdct(signal.mdct(x, 32, pad_end=True) * 0.5))
    yield from on_sound("frames", lambda x: signal.frame(x, 30, 12, pad_end=True, pad_value=1))
    yield from on_sound("overlapped", lambda x: signal.overlap_and_add(signal.frame(x, 30, 12), 7))
    yield from on_sound("window-of-the-sound", lambda x: x * signal.hann_window(tf.shape(x)[1], periodic=False))


def _speech_commands(x, rate=16000, **settings):
    powers = tf.raw_ops.AudioSpectrogram(input=x, window_size=120, stride=40, magnitude_squared=True)
    return tf.raw_ops.Mfcc(spectrogram=powers, sample_rate=rate, **settings)


def speech_commands():
    for name, sound in (("fixed", real(400, 1, within=(-1, 1))), ("free", real(-400, 2, within=(-1, 1)))):
        for width in (32, 45):
            spectrogram = partial(tf.raw_ops.AudioSpectrogram, window_size=width, stride=20)
            yield case(f"audio-spectrogram-{width}-{name}", lambda x, f=spectrogram: f(input=x), sound)
        yield case(f"audio-mfcc-{name}", _speech_commands, sound)
    bands = {"lower_frequency_limit": 300, "upper_frequency_limit": 3700, "filterbank_channel_count": 10}
    mono = real(400, 1, within=(-1, 1))
    yield case("audio-mfcc-of-few-bands", partial(_speech_commands, rate=8000, **bands, dct_coefficient_count=10), mono)
    rates = whole(within=(8000, 44100))
    yield case("audio-mfcc-at-a-given-rate", _speech_commands, mono, rates, needs_samples=True)


def _keras_operations():
    yield "stft", lambda ops, x: ops.stft(x, 48, 16, 64)
    yield "stft-plain", lambda ops, x: ops.stft(x, 32, 12, 32, window=None, center=False)
    yield "rfft", lambda ops, x: ops.rfft(x)
    yield "irfft", lambda ops, x: ops.irfft(ops.rfft(x, 50), 50)
    yield "fft", lambda ops, x: ops.fft((x, ops.tanh(x)))
    yield "fft2", lambda ops, x: ops.fft2(ops.stft(x, 16, 16, 16))
    yield "istft", lambda ops, x: ops.istft(ops.stft(x, 48, 16, 64, "hamming"), 48, 16, 64, window="hamming")


def keras_layers():
    mel = {"fft_length": 128, "sequence_stride": 40, "num_mel_bins": 12}
    layers = {
        "mel": ("MelSpectrogram", mel),
        "mel-of-magnitudes": ("MelSpectrogram", mel | {"power_to_db": False, "mag_exp": 1, "sequence_length": 100}),
        "mel-default": ("MelSpectrogram", {"window": "hamming", "top_db": 40}),
    }
    for kind, sound in LENGTHS.items():
        for name, (layer, settings) in layers.items():
            own = real(-2, sound.shape[1] * 8, within=(-1, 1)) if "default" in name else sound
            build = partial(_keras_layer, layer, settings)
            yield case(f"keras3-{name}-{kind}", build, own, keras="keras", growths=GROWTHS, tolerance=1e-3)
        for mode in ("psd", "magnitude", "real", "stft"):
            settings = {"mode": mode, "frame_length": 40, "frame_step": 20, "fft_length": 64, "padding": "same"}
            channels = real(*sound.shape, 2, within=(-1, 1))
            build = partial(_keras_layer, "STFTSpectrogram", settings)
            yield case(f"keras3-stft-layer-{mode}-{kind}", build, channels, keras="keras")
        for name, function in _keras_operations():
            if kind == "fixed" or not name.startswith("fft"):  # Keras takes no free size for those.
                yield case(f"keras3-{name}-{kind}", lambda keras, x, f=function: f(keras.ops, x), sound, keras="keras")
        yield case(f"keras2-stft-{kind}", lambda _, x: tf.abs(signal.stft(x, 64, 16)), sound, keras="tf_keras")
        yield case(f"keras2-istft-{kind}", _keras2_denoised, sound, keras="tf_keras")


def _keras2_denoised(keras, x):
    spectrum = signal.stft(x, 64, 16)
    mask = keras.layers.Dense(33, "sigmoid")(tf.abs(spectrum))
    return signal.inverse_stft(spectrum * tf.cast(mask, tf.complex64), 64, 16)


def _keras_layer(name, settings, keras, x):
    return getattr(keras.layers, name)(**settings)(x)


CASES = [*transforms(), *arithmetic(), *front_ends(), *speech_commands(), *keras_layers()]
# TFLite has only the real transform, which LiteRT runs only for powers of two.
IN_TFLITE = """
    rfft-of-2 rfft-of-16 rfft-to-4 rfft-to-16 rfft2d-to-1x8 rfft2d-to-2x4 rfft2d-to-8x16 rfft-from-a-free-size
    stft-64-16-* stft-50-21-* stft-300-75-* stft-padded-* stft-of-* stft-in-a-branch-* log-mel-* frames-* keras2-stft-*
"""
