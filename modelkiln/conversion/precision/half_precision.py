"""fp16 and bf16: find, by running the model, the nodes that have to stay in float32."""

from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from modelkiln.contract.report import KeptNode
from modelkiln.conversion.check.column_spread import columns_of
from modelkiln.conversion.check.loss_budget import column_error, contrast_error, relative_error
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.operators import constant, label
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.passes import NarrowPrecisionPass, RoundingTwinPass
from modelkiln.conversion.passes.narrowing import FLOAT
from modelkiln.conversion.precision.narrowable import narrowable

# A quarter of float16's largest number, since the inputs in use will not be exactly those that were tried.
_SAFE_IN_FLOAT16 = 2**14

# It checks a narrowed model, and gives the feed that it is worst on, or None if it is close enough on all.
WorstFeed = Callable[[ir.Model], Tensors | None]


def in_half_precision(
    model: ir.Model,
    dtype: ir.DataType,
    feeds: Iterable[Tensors] | None,
    worst_feed: WorstFeed,
    seconds: float,
    spared: Collection[ir.Node],
) -> tuple[ir.Model, list[KeptNode]]:
    """The model with as many nodes in `dtype` as keep its results, and the nodes that stay in float32.

    The nodes in `spared` stay whatever the feeds show. Without feeds, nothing is run.
    """
    nodes = {str(node.outputs[0].name): node for node in narrowable(model, dtype)}
    overflowing = _overflowing(model, nodes, feeds, seconds) if dtype == ir.DataType.FLOAT16 and feeds else []
    kept = {name: KeptNode(node=label(node), reason="accuracy") for name, node in nodes.items() if node in spared}
    kept |= {name: KeptNode(node=label(nodes[name]), reason="overflow") for name in overflowing}
    count = 1
    while True:
        reduced = [name for name in nodes if name not in kept]
        result = NarrowPrecisionPass(dtype, set(reduced))(model).model
        feed = worst_feed(result) if reduced and feeds else None
        if feed is None:
            return result, [kept[name] for name in nodes if name in kept]
        # An error that grows at a node often comes from the rounding of its inputs, as in a difference.
        for name in _by_harm(model, dtype, [nodes[name] for name in reduced], feed, seconds)[:count]:
            for node in (nodes[name], *nodes[name].predecessors()):
                if (key := str(node.outputs[0].name)) in nodes:
                    kept.setdefault(key, KeptNode(node=label(node), reason="accuracy"))
        count *= 2


def twin_runner(model: ir.Model, seconds: float) -> OnnxRunner:
    """A runner that rounds as the model's narrow types would. Raises `RunError`."""
    return OnnxRunner(onnx_files.save_draft(RoundingTwinPass()(model).model), seconds, literal=True)


def _floats_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in (*node.inputs, *node.outputs) if value and value.name and value.dtype == FLOAT]


def _largest_finite(weight: ir.Value) -> float:
    array = constant(weight)
    assert array is not None
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _overflowing(model: ir.Model, nodes: dict[str, ir.Node], feeds: Iterable[Tensors], seconds: float) -> list[str]:
    values = {str(value.name): value for node in nodes.values() for value in _floats_of(node)}
    weights = {name: value for name, value in values.items() if value.const_value is not None}
    largest = {name: _largest_finite(value) for name, value in weights.items()}

    gauged = model.clone()
    editor, tensors, gauges = GraphEditor(gauged, "gauge"), ir.convenience.create_value_mapping(gauged.graph), {}
    for name in (name for name in values if name not in weights):
        size = editor.node("Abs", tensors[name])
        gauged.graph.extend([size, gauge := editor.node("ReduceMax", size.outputs[0], keepdims=0)])
        gauged.graph.outputs.append(gauge.outputs[0])
        gauges[str(gauge.outputs[0].name)] = name
    if gauges:
        runner = OnnxRunner(onnx_files.save_draft(gauged), seconds, literal=True)
        for results in (runner.run(feed, list(gauges)) for feed in feeds):
            largest |= {name: max(largest.get(name, 0), float(results[gauge])) for gauge, name in gauges.items()}
    return [
        key
        for key, node in nodes.items()
        if any(largest[str(value.name)] > _SAFE_IN_FLOAT16 for value in _floats_of(node))
    ]


def _by_harm(model: ir.Model, dtype: ir.DataType, nodes: list[ir.Node], feed: Tensors, seconds: float) -> list[str]:
    """The nodes, by how much more error their result has than their inputs."""
    names = [str(node.outputs[0].name) for node in nodes]
    exposed = model.clone()
    made = [value for node in exposed.graph for value in node.outputs if value.name and value.dtype == FLOAT]
    exposed.graph.outputs[:] = made

    def run(each: ir.Model) -> Tensors:
        return twin_runner(each, seconds).run(feed, [str(value.name) for value in made])

    try:
        exact, rounded = run(exposed), run(NarrowPrecisionPass(dtype, set(names))(exposed).model)
    except RunError:
        return names[::-1]
    errors = {name: min(relative_error(exact[name], rounded[name]), 1e9) for name in exact}
    # An output's error may lie in one column. Where its error is gross, the two may not even have the same shape.
    for name in {str(value.name) for value in model.graph.outputs if errors.get(str(value.name), 1) < 1}:
        pair = exact[name], rounded[name]
        errors[name] = max(errors[name], column_error(columns_of([exact[name]]), *pair), contrast_error(*pair))

    def worst(values: Sequence[ir.Value | None]) -> float:
        return max((errors.get(str(value.name), 0) for value in values if value), default=0)

    harm = {name: worst(node.outputs) - worst(node.inputs) for name, node in zip(names, nodes, strict=True)}
    return sorted(names, key=lambda name: -harm[name])
