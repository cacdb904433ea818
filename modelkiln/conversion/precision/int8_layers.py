"""int8: find, by running the model, the layers that have to stay in float32."""

from collections.abc import Callable, Iterator

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from modelkiln.contract.report import KeptNode
from modelkiln.conversion.check.loss_budget import relative_error
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.operators import label
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.passes import QuantisePass
from modelkiln.conversion.passes.int8 import quantisable

# The search sees only samples that calibrated the model, and others may do worse.
_SHARE_TO_AIM_FOR = 0.7

# It checks a quantised model, and gives the share of the tolerance that it uses, and the feed to trace its error on.
Measure = Callable[[ir.Model], tuple[float, Tensors | None]]


def in_int8(
    model: ir.Model, calibration: Iterator[Tensors], measure: Measure, seconds: float
) -> tuple[ir.Model, list[KeptNode]]:
    """The quantised model, and the layers that stay in float32 to keep its results. Those are at most half."""
    ranges, layers = onnx_files.new_path(), quantisable(model)
    best, best_kept = QuantisePass(calibration, ranges)(model).model, set[ir.Node]()
    least, feed = measure(best)
    if least <= _SHARE_TO_AIM_FOR or feed is None:
        return best, []
    for kept in _growing_sets(_by_harm(model, best, feed, seconds)):
        result = QuantisePass(iter(()), ranges, {label(layer) for layer in kept})(model).model
        if (used := measure(result)[0]) < least:
            least, best, best_kept = used, result, kept
        if least <= _SHARE_TO_AIM_FOR:
            break
    return best, [KeptNode(node=label(layer), reason="accuracy") for layer in layers if layer in best_kept]


def _growing_sets(ranked: list[ir.Node]) -> Iterator[set[ir.Node]]:
    """The first layer, the first two, four and so on, up to half. Layers that share an input share its rounding."""
    kept, count = set[ir.Node](), 1
    for layer in ranked:
        grown = kept | {other for other in ranked if other.inputs[0] is layer.inputs[0]}
        if 2 * len(grown) > len(ranked):
            break
        kept = grown
        if len(kept) >= count:
            yield kept
            count = 2 * len(kept)
    if len(kept) > count // 2:
        yield kept


def _by_harm(model: ir.Model, quantised: ir.Model, feed: Tensors, seconds: float) -> list[ir.Node]:
    """The layers, by the error that each makes in int8 when it is given its exact inputs."""
    layers = {label(layer): layer for layer in quantisable(model)}
    apart, inputs, results = quantised.clone(), dict[str, ir.Value](), dict[ir.Node, ir.Value]()
    for node in (node for node in apart.graph if node.name in layers):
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
