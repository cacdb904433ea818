"""Elementwise functions that tf2onnx lacks or gets wrong."""

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs

_SERIES_BELOW = 0.01  # Nearer to zero, 1 + x has lost too many of x's digits.


@repairs("Log1p")
def log1p(site: Site) -> None:
    _by_series_near_zero(site, site.op("Log", site.op("Add", site.inputs[0], site.number(1))), -1 / 2, 1 / 3)


@repairs("Expm1")
def expm1(site: Site) -> None:
    _by_series_near_zero(site, site.op("Sub", site.op("Exp", site.inputs[0]), site.number(1)), 1 / 2, 1 / 6)


def _by_series_near_zero(site: Site, plain: str, second: float, third: float) -> None:
    (x,) = site.inputs
    inner = site.op("Add", site.op("Mul", x, site.number(third)), site.number(second))
    series = site.op("Mul", x, site.op("Add", site.op("Mul", x, inner), site.number(1)))
    site.becomes(site.op("Where", site.op("Less", site.op("Abs", x), site.number(_SERIES_BELOW)), series, plain))


@repairs("MulNoNan")
def multiply_without_nan(site: Site) -> None:
    x, y = site.inputs
    site.becomes(site.op("Where", site.op("Equal", y, site.number(0)), site.number(0), site.op("Mul", x, y)))


@repairs("Atan2")
def atan2(site: Site) -> None:
    """Convert Atan2. tf2onnx takes -0 for 0, which puts the result on the other side of the circle."""
    y, x = site.inputs

    def is_negative(value: str) -> str:
        return site.op("Less", site.op("Add", value, site.op("Reciprocal", value)), site.number(0))

    is_diagonal = site.op("Equal", site.op("Abs", y), site.op("Abs", x))  # 0 / 0 and inf / inf would be NaN.
    slope = site.op("Where", is_diagonal, site.op("Mul", site.op("Sign", y), site.op("Sign", x)), site.op("Div", y, x))
    half_turn = site.op("Where", is_negative(y), site.number(-np.pi), site.number(np.pi))
    site.becomes(site.op("Add", site.op("Atan", slope), site.op("Where", is_negative(x), half_turn, site.number(0))))


@repairs("EuclideanNorm")
def euclidean_norm(site: Site) -> None:
    axes = np.ravel(site.required_constant(site.inputs[1])).tolist()
    site.becomes(site.with_axes("ReduceL2", site.inputs[0], axes, keepdims=int(site.attribute("keep_dims"))))


@repairs("Print")
def print_and_pass_on(site: Site) -> None:
    """Convert Print to an identity. tf2onnx removes it as if nothing used its result."""
    site.becomes(site.inputs[0])
