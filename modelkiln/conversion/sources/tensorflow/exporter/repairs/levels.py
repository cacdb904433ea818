"""What the quantising operators share: the integers that they round to, and their ways of rounding."""

from typing import NamedTuple

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Operand, Site


class Levels(NamedTuple):
    """The range of integers that real numbers are rounded to."""

    lowest: int
    highest: int

    @classmethod
    def of(cls, bits: int, *, signed: bool, narrow: bool | None) -> "Levels":
        return cls(bool(narrow) - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if signed else cls(0, 2**bits - 1)

    def scaling(self, site: Site, low: Operand, high: Operand) -> tuple[str, str, str]:
        """The largest factor that keeps both bounds within the levels, its inverse, and whether `low` sets it."""
        op, unlimited = site.op, site.number(np.finfo(site.dtype(site.inputs[0])).max)
        sides = [(site.number(self.lowest), low), (site.number(self.highest), high)]
        by_low, by_high = (
            op("Where", op("Greater", op("Mul", level, bound), site.number(0)), op("Div", level, bound), unlimited)
            for level, bound in sides
        )
        is_set_by_low = op("Less", by_low, by_high)
        step = op("Where", is_set_by_low, *(op("Div", bound, level) for level, bound in sides))
        return op("Min", by_low, by_high), step, is_set_by_low


def along_axis(site: Site, bound: Operand) -> Operand:
    """A bound for each channel, shaped to broadcast along the node's `axis`."""
    axis = site.attribute("axis", -1)
    return (
        bound if axis < 0 else site.op("Reshape", bound, np.array([-1] + [1] * (site.rank(site.inputs[0]) - axis - 1)))
    )


def rounded(site: Site, values: str, mode: str) -> str:
    """Round to whole numbers, with halves going as one of TensorFlow's `round_mode`s says."""
    op = site.op
    if mode == "HALF_TO_EVEN":
        return op("Round", values)
    if mode == "HALF_AWAY_FROM_ZERO":
        return op("Mul", op("Sign", values), rounded(site, op("Abs", values), "HALF_UP"))
    whole, half = op("Floor", values), op("Cast", np.float32(0.5), to=site.graph.get_dtype(values))
    return op("Where", op("Less", op("Sub", values, whole), half), whole, op("Ceil", values))
