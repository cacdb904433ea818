"""Fourier transforms and their shifts. tf2onnx has a few of them, and only where a magnitude is taken straight away."""

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.complex_numbers import complex_op
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs

# The number of axes, and whether it is the inverse.
_TRANSFORMS = {
    f"{'I' * is_inverse}{real}FFT{suffix}": (count, is_inverse)
    for count, suffix in enumerate(("", "2D", "3D"), 1)
    for is_inverse in (False, True)
    for real in ("", "R")
} | {"TFL_RFFT2D": (2, False)}


@repairs(*_TRANSFORMS)
def transform(site: Site) -> None:
    """Convert a transform of the last axes, one at a time. Only a real one has lengths, and halves its last axis."""
    (count, is_inverse), (result, *lengths) = _TRANSFORMS[site.operator], site.inputs
    sizes, known = site.sizes(result), site.constant(lengths[0]) if lengths else None
    for at in range(count) if is_inverse else reversed(range(count)):
        axis = len(sizes) - count + at
        fixed = {"size": sizes[axis], "length": -1 if known is None else int(known[at])}
        result = complex_op(
            site,
            "Fourier",
            result,
            *(site.op("Gather", vector, np.array(at)) for vector in lengths if known is None),
            **{name: size for name, size in fixed.items() if size > 0},
            axis=axis,
            rank=len(sizes),
            inverse=int(is_inverse),
            onesided=int(bool(lengths) and at == count - 1),
            power=float(is_inverse),
        )
    site.becomes(complex_op(site, "Real", result) if lengths and is_inverse else result)


@repairs("Roll")
def roll(site: Site) -> None:
    """Convert Roll, which shifts a spectrum. tf2onnx's form is invalid unless it has one shift, given as a scalar."""
    result, shifts, axes = site.inputs
    op, end = site.op, np.array([np.iinfo(np.int64).max])
    shifts = op("Reshape", site.cast(shifts, np.int64), np.array([-1]))
    for at, axis in enumerate(site.required_constant(axes).astype(np.int64).reshape(-1, 1)):
        size = op("Gather", op("Shape", site.inputs[0]), axis)
        cut = op("Sub", size, op("Mod", op("Gather", shifts, np.array([at])), size))
        halves = op("Slice", result, cut, end, axis), op("Slice", result, np.array([0]), cut, axis)
        result = op("Concat", *halves, axis=axis.item())
    site.becomes(result)
