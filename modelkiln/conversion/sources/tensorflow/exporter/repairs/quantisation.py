"""Fake quantisation. tf2onnx takes only eight bits over the full range, which ONNX's own operators can say."""

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs


@repairs("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantisation(site: Site) -> None:
    lowest, highest = int(site.attribute("narrow_range")), 2 ** site.attribute("num_bits") - 1
    if (lowest, highest) == (0, 255) and not site.operator.endswith("PerChannel"):
        site.as_stock()
        return
    bounds = [site.required_constant(name) for name in site.inputs[1:]] or [
        site.attribute("min"),
        site.attribute("max"),
    ]
    low, high = np.array(bounds, np.float32)
    step = (high - low) / np.float32(highest - lowest)
    # The range is moved so that zero is one of its steps.
    zero = np.clip(np.floor(lowest - low / step + np.float32(0.5)), lowest, highest)
    low, high = (lowest - zero) * step, (highest - zero) * step
    above_low = site.op("Sub", site.op("Min", site.op("Max", site.inputs[0], low), high), low)
    steps = site.op("Floor", site.op("Add", site.op("Mul", above_low, 1 / step), np.float32(0.5)))
    site.becomes(site.op("Add", site.op("Mul", steps, step), low))
