"""The comparison of strings, and their case. tf2onnx compares them by reading them as numbers."""

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.lookup import position_among
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs

_FLAT = np.array([-1])


@repairs("Equal", "NotEqual")
def equality(site: Site) -> None:
    if site.dtype(site.inputs[0]) != np.object_:
        site.as_stock()
        return
    is_equal = site.op("Equal", *_as_numbers(site))
    site.becomes(is_equal if site.operator == "Equal" else site.op("Not", is_equal))


def _as_numbers(site: Site) -> list[str]:
    """Both operands as numbers that are equal where the strings are. ONNX compares strings only from opset 19."""
    op = site.op
    if constants := [value for name in site.inputs if (value := site.constant(name)) is not None]:
        return [position_among(site, name, np.unique(constants[0])) for name in site.inputs]
    first, second = (op("Reshape", name, _FLAT) for name in site.inputs)
    both, split = op("Concat", first, second, axis=0), op("Shape", first)
    numbers = site.graph.make_node("Unique", [both], output_count=3, op_name_scope=site.node.name).output[2]
    parts = [op("Slice", numbers, *ends) for ends in ((np.array([0]), split), (split, op("Shape", both)))]
    return [site.reshaped(part, op("Shape", name)) for part, name in zip(parts, site.inputs, strict=True)]


@repairs("StringLower", "StringUpper")
def change_case(site: Site) -> None:
    """Convert a change of case. Like TensorFlow, the locale "C" changes only ASCII, and every machine has it."""
    if site.attribute("encoding"):
        raise ValueError("only the case of ASCII letters can be changed, since any other depends on a locale")
    (strings,), op = site.inputs, site.op
    # The operator takes one axis, which must not be empty.
    row = op("Concat", op("Reshape", strings, _FLAT), np.array(["a"], object), axis=0)
    action = site.operator.removeprefix("String").upper()
    changed = op("StringNormalizer", row, case_change_action=action, is_case_sensitive=1, locale="C")
    site.becomes(site.reshaped(op("Slice", changed, np.array([0]), np.array([-1])), op("Shape", strings)))
