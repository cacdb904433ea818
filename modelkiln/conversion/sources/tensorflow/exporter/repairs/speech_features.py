"""`AudioSpectrogram` and `Mfcc`, the front end of TensorFlow's speech commands example, which TFLite has too."""

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.complex_numbers import complex_op
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs

_MEL_BREAK_HERTZ = 700
_LEAST_ENERGY = 1e-12


@repairs("AudioSpectrogram", "TFL_AudioSpectrogram")
def spectrogram(site: Site) -> None:
    """Convert [samples, channels] to [channels, frames, bins], with a Hann window that is padded to a power of two."""
    (sound,), op, width = site.inputs, site.op, site.attribute("window_size")
    limit = op("Sub", op("Gather", op("Shape", sound), np.array(0)), np.array(width - 1))
    starts = op("Range", np.array(0), limit, np.array(site.attribute("stride")))
    places = op("Add", site.with_axes("Unsqueeze", starts, [1]), np.arange(width))
    frames = op("Gather", op("Transpose", sound, perm=[1, 0]), places, axis=1)
    windowed = op("Mul", frames, np.hanning(width + 1)[:-1].astype(np.float32))
    site.graph.copy_dtype(sound, windowed)
    settings = {"axis": 2, "rank": 3, "size": width, "length": 1 << (width - 1).bit_length(), "onesided": 1}
    magnitude = complex_op(site, "Abs", complex_op(site, "Fourier", windowed, **settings, inverse=0, power=0.0))
    site.becomes(op("Mul", magnitude, magnitude) if site.attribute("magnitude_squared") else magnitude)


@repairs("Mfcc", "TFL_Mfcc")
def cepstrum(site: Site) -> None:
    """Convert a squared spectrogram to the cosine transform of the logarithms of its mel bands' magnitudes."""
    op, bands = site.op, site.attribute("filterbank_channel_count")
    energies = op("MatMul", op("Sqrt", site.inputs[0]), _mel_filters(site, bands))
    angles = np.outer(np.arange(bands) + 0.5, np.arange(site.attribute("dct_coefficient_count"))) * np.pi / bands
    cosines = (np.cos(angles) * np.sqrt(2 / bands)).astype(np.float32)
    site.becomes(op("MatMul", op("Log", op("Max", energies, site.number(_LEAST_ENERGY))), cosines))


def _mel_filters(site: Site, bands: int) -> str:
    """Triangular filters, as [bins, bands]. They are made in the graph, since the sample rate may be an input."""
    op, number, (powers, rate) = site.op, site.number, site.inputs
    lowest, highest = (site.attribute(f"{end}_frequency_limit") for end in ("lower", "upper"))
    first, last = np.log1p(np.array([lowest, highest]) / _MEL_BREAK_HERTZ)
    centres, spacing = np.linspace(first, last, bands + 2, dtype=np.float32)[1:-1], (last - first) / (bands + 1)
    known = (site.shape(powers) or [-1])[-1]
    bins = number(known) if known > 0 else site.cast(op("Gather", op("Shape", powers), np.array(2)), np.float32)
    step = op("Div", site.cast(rate, np.float32), op("Mul", op("Sub", bins, number(1)), number(2)))
    hertz = op("Mul", site.with_axes("Unsqueeze", op("Range", number(0), bins, number(1)), [1]), step)
    mels = op("Log", op("Add", op("Div", hertz, number(_MEL_BREAK_HERTZ)), number(1)))
    distances = op("Div", op("Abs", op("Sub", mels, centres)), number(spacing))
    # The bins up to half a step above the lower limit are left out.
    is_used = op("Greater", hertz, op("Add", op("Div", step, number(2)), number(lowest)))
    return op("Where", is_used, op("Relu", op("Sub", number(1), distances)), number(0))
