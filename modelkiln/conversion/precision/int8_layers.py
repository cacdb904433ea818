"""Measure, by running a model, what int8 does to each of its layers."""

import contextlib
from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from modelkiln.conversion.check.loss_budget import relative_error
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.operators import label
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.passes.int8 import quantisable


def channel_peaks(model: ir.Model, names: Collection[str], feeds: Iterable[Tensors], seconds: float) -> Tensors:
    """For each of these tensors, the largest size that each channel of its last axis has on the feeds."""
    exposed, peaks = model.clone(), Tensors()
    tensors = ir.convenience.create_value_mapping(exposed.graph)
    exposed.graph.outputs[:] = [tensors[name] for name in names]
    with contextlib.suppress(RunError):
        runner = OnnxRunner(onnx_files.save_draft(exposed), seconds, literal=True)
        for name, array in (each for feed in feeds for each in runner.run(feed, list(names)).items()):
            sizes = np.abs(np.nan_to_num(array, posinf=0, neginf=0)).reshape(-1, array.shape[-1])
            peaks[name] = np.maximum(sizes.max(0, initial=0), peaks.get(name, 0))
    return peaks


def by_harm(model: ir.Model, quantised: ir.Model, feed: Tensors, seconds: float) -> list[ir.Node]:
    """The layers, by the error that each makes in int8 when it is given its exact inputs."""
    layers = {label(layer): layer for layer in quantisable(model)}
    apart, inputs, results = quantised.clone(), dict[str, ir.Value](), dict[ir.Node, ir.Value]()
    for node in (node for node in apart.graph if node.name in layers and _quantise_node_before(node.inputs[0])):
        layer = layers[str(node.name)]
        results[layer] = node.outputs[0]
        for value, exact in zip(node.inputs, layer.inputs, strict=False):
            rounding = _quantise_node_before(value)
            if rounding and exact:
                given = ir.val(f"{exact.name}_exact", ir.DataType.FLOAT)
                rounding.replace_input_with(0, inputs.setdefault(str(exact.name), given))
    apart.graph.inputs.extend(inputs.values())
    apart.graph.outputs[:] = results.values()
    RemoveUnusedNodesPass()(apart)

    exposed = model.clone()
    names = [*(inputs.keys() - feed.keys()), *(str(layer.outputs[0].name) for layer in results)]
    tensors = ir.convenience.create_value_mapping(exposed.graph)
    exposed.graph.outputs[:] = [tensors[name] for name in dict.fromkeys(names)]

    def run(each: ir.Model, arrays: Tensors) -> Tensors:
        runner = OnnxRunner(onnx_files.save_draft(each), seconds, literal=True)
        return runner.run(arrays, runner.output_names)

    try:
        wanted = feed | run(exposed, feed)
        got = run(apart, feed | {str(value.name): wanted[name] for name, value in inputs.items()})
    except RunError:
        return []
    harm = {
        layer: relative_error(wanted[str(layer.outputs[0].name)], got[str(value.name)])
        for layer, value in results.items()
    }
    return sorted(harm, key=lambda layer: -harm[layer])


def _quantise_node_before(value: ir.Value | None) -> ir.Node | None:
    """The QuantizeLinear of the pair that gives this tensor. A weight is stored quantised, and has none."""
    last = value.producer() if value else None
    first = last.predecessors() if last and last.op_type == "DequantizeLinear" else ()
    return next((node for node in first if node.op_type == "QuantizeLinear"), None)
