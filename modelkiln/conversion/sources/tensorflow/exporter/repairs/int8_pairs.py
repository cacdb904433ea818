"""Write symmetric int8 quantisers as Q/DQ pairs, from which TensorRT makes int8 layers."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import numpy as np

from modelkiln.contract.edits import Edit
from modelkiln.conversion.sources.tensorflow.exporter.repairs.levels import along_axis
from modelkiln.conversion.sources.tensorflow.exporter.repairs.quantisation import quantise_and_dequantise
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import HANDLERS, Site
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph

_OPERATORS = ("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
_SYMMETRIC_INT8 = {"signed_input": True, "num_bits": 8, "range_given": True, "round_mode": "HALF_TO_EVEN"}
_PER_CHANNEL_SINCE = 13


def applied() -> AbstractContextManager[Any]:
    return mock.patch.dict(HANDLERS, dict.fromkeys(_OPERATORS, _as_a_pair))


def about_pairs(graph: Graph, *, is_for_an_engine: bool) -> list[Edit]:
    """The decision on a graph's quantisers, if it has any that could become pairs."""
    names = [node.name for node in graph.all_nodes() if node.op in _OPERATORS and node.attr["signed_input"].b]
    evidence = "ONNX Runtime's int8 kernels saturate on x86 processors without VNNI, and TensorRT needs Q/DQ pairs."
    if is_for_an_engine:
        summary = (
            "Symmetric int8 quantisers become Q/DQ pairs, for TensorRT. In ONNX Runtime on an x86 processor without "
            "VNNI, those are right only with the session setting `session.x64quantprecision`."
        )
    else:
        summary = "Quantisers become float arithmetic. With `tensorrt` set, symmetric int8 ones become Q/DQ pairs."
    return [Edit.checked("quantisation", summary, evidence, names)] if names else []


def _as_a_pair(site: Site) -> None:
    values, low, high = site.inputs[0], site.constant(site.inputs[1]), site.constant(site.inputs[2])
    is_plain = site.dtype(values) == np.float32 and site.opset >= _PER_CHANNEL_SINCE
    is_symmetric_int8 = all(site.attribute(name) == wanted for name, wanted in _SYMMETRIC_INT8.items())
    if low is None or high is None or not (is_plain and is_symmetric_int8 and np.all((low < 0) & (high > 0))):
        quantise_and_dequantise(site)
        return
    is_narrow, axis = bool(site.attribute("narrow_range")), site.attribute("axis", -1)
    lowest = np.float32(-127 if is_narrow else -128)
    step = np.asarray(np.maximum(low / lowest, high / np.float32(127)))
    if is_narrow:  # QuantizeLinear has the whole range.
        values = site.op("Max", values, along_axis(site, step * lowest))
    settings, zero = {"axis": axis} if axis >= 0 else {}, np.zeros(step.shape, np.int8)
    stored = site.op("QuantizeLinear", values, step, zero, **settings)
    site.becomes(site.op("DequantizeLinear", stored, step, zero, **settings))
