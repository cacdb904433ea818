"""Division and remainders. TensorFlow's `//` and `%` round down; tf2onnx's round integers towards zero."""

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs


@repairs("FloorMod")
def floor_mod(site: Site) -> None:
    dividend, divisor = site.inputs
    if site.dtype(dividend).kind in "iu":
        site.becomes(site.op("Mod", dividend, divisor))
        return
    zero = np.zeros((), site.dtype(dividend))
    remainder = site.op("Mod", dividend, divisor, fmod=1)
    has_wrong_sign = site.op("Less", site.op("Mul", remainder, site.op("Sign", divisor)), zero)
    site.becomes(site.op("Where", has_wrong_sign, site.op("Add", remainder, divisor), remainder))


@repairs("FloorDiv")
def floor_div(site: Site) -> None:
    dividend, divisor = site.inputs
    if site.dtype(dividend).kind != "i":
        site.as_stock()
        return
    site.becomes(site.op("Div", site.op("Sub", dividend, site.op("Mod", dividend, divisor)), divisor))


@repairs("TruncateMod", "Mod")
def truncating_mod(site: Site) -> None:
    dividend, divisor = site.inputs
    if site.dtype(dividend).kind == "f":
        site.becomes(site.op("Mod", dividend, divisor, fmod=1))
    else:  # ONNX Runtime's fmod goes through floating point.
        site.becomes(site.op("Sub", dividend, site.op("Mul", site.op("Div", dividend, divisor), divisor)))
