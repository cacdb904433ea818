"""Export a frozen graph with tf2onnx."""

import contextlib
import logging
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import onnx_ir as ir
import tensorflow as tf
from google.protobuf.message import EncodeError
from tf2onnx import optimizer, tf_loader, tfonnx

from modelkiln.contract.errors import gist, listed
from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.core.operators import RECURRENT, bodies_of
from modelkiln.conversion.core.tensors import Shapes, probe_name
from modelkiln.conversion.passes import ChangeOpsetPass, FixInputsPass, GatherStringsSinglyPass, RenameIoPass
from modelkiln.conversion.sources.interface import Export, Exporter
from modelkiln.conversion.sources.leftovers import refuse_leftovers
from modelkiln.conversion.sources.tensorflow.exporter import repairs
from modelkiln.conversion.sources.tensorflow.exporter.lowering import lower, with_hashes_spelled_out
from modelkiln.conversion.sources.tensorflow.exporter.repairs import arrays, bfloat16, control_flow, int8_pairs
from modelkiln.conversion.sources.tensorflow.exporter.repairs.array_order import are_written_in_order
from modelkiln.conversion.sources.tensorflow.exporter.support import NEWEST_OPSET, choose_opset
from modelkiln.conversion.sources.tensorflow.exporter.weights import set_aside
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.edits.freezing import too_large
from modelkiln.conversion.sources.tensorflow.graph.reading.graph_def import graph_from_proto
from modelkiln.conversion.sources.tensorflow.graph.structure.cuts import CutName
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import make_node, make_placeholder
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import WHILES

OPTIMISER, FUSION, PAIRS = "tf2onnx's optimiser", "tf2onnx's operator fusion", "the use of Q/DQ pairs"
CUT_IT_OFF = "Try another `opset`, or leave that part out with `inputs` or `outputs`."
_QUICK_TO_OPTIMISE = 150  # Nodes.
_BETTER_WITH_TF2ONNX = {"DequantizeLinear", "Einsum", "ReduceProd", *RECURRENT}

_log = logging.getLogger(__name__)


class FrozenGraphExporter(Exporter):
    """The exporter for every TensorFlow format but TFLite."""

    optimisations = (OPTIMISER,)

    def __init__(self, frozen: Frozen, cut_name: CutName, *, offers_frozen_graph: bool, writes_pairs: bool) -> None:
        self.fusions = (FUSION, PAIRS) if writes_pairs else (FUSION,)
        self._frozen, self._cut_name, self._offers_frozen_graph = frozen, cut_name, offers_frozen_graph

    @cached_property
    def _exportable(self) -> Frozen:
        return with_hashes_spelled_out(self._frozen)

    def choose_opset(self, asked: int | None) -> int:
        return choose_opset(self._exportable, asked, self._cut_name)

    def export(self, shapes: Shapes, opset: int, steps: Collection[str], exposed: Sequence[str] = ()) -> Export:
        with int8_pairs.applied() if PAIRS in steps else contextlib.nullcontext():
            return _export(self._exportable, shapes, opset, steps, exposed)

    def frozen_graph(self) -> bytes | None:
        if not self._offers_frozen_graph or not self._frozen.fits_one_message:
            return None
        content: bytes = self._frozen.standalone().to_proto().SerializeToString(deterministic=True)
        return content


def _export(frozen: Frozen, shapes: Shapes, opset: int, steps: Collection[str], exposed: Sequence[str]) -> Export:
    graph = frozen.graph.copy()
    for name, node in frozen.inputs.items():
        graph.put(make_placeholder(node, graph.nodes[node].attr["dtype"].type, shapes[name]))
    # Identities of our own give each result a tensor to itself, even where two names stand for one.
    results = {}
    for number, (name, tensor) in enumerate([*frozen.outputs.items(), *((probe_name(t), t) for t in exposed)]):
        end = make_node(graph.unused_name(f"result_{number}"), "Identity", [tensor], T=graph.dtype(tensor) or 0)
        graph.put(end)
        results[f"{end.name}:0"] = name
    lower(graph, frozen.tables)
    # Only the optimiser folds the transposes that are then left on the weights.
    weights = set_aside(graph) if OPTIMISER in steps or not frozen.fits_one_message else {}
    inputs = [*(f"{node}:0" for node in frozen.inputs.values()), *weights]

    try:
        with tf.Graph().as_default():
            simplified = graph_from_proto(tf_loader.tf_optimize(inputs, list(results), graph.to_proto()))
    except (ValueError, tf.errors.OpError) as error:
        raise ExportError(
            "unsupported_op", f"TensorFlow refuses the frozen graph: {gist(error)}", CUT_IT_OFF
        ) from error
    except EncodeError as error:
        raise too_large() from error
    bfloat16.widen(simplified)
    control_flow.gate_constant_branches(simplified)
    control_flow.separate_function_names(simplified)

    def finish(model: ir.Model) -> ir.Model:
        FixInputsPass(weights)(model)
        refuse_leftovers(model, CUT_IT_OFF)
        control_flow.state_loop_counters(model)
        GatherStringsSinglyPass()(model)
        RenameIoPass(list(frozen.inputs), list(results.values()))(model)
        return ChangeOpsetPass(opset)(model).model

    def convert(plain_arrays: bool) -> Export:
        try:
            prepared = arrays.as_plain_tensors(simplified) if plain_arrays else simplified
            converted = _convert(prepared, inputs, list(results), frozen, min(opset, NEWEST_OPSET), steps)
        except Exception as error:  # tf2onnx raises whatever it trips over.
            raise _refusal(error, simplified) from error
        return converted.finished_with(finish)

    if not arrays.has_arrays(simplified):
        return convert(plain_arrays=False)
    if FUSION in steps:
        try:  # tf2onnx's own way with arrays gives the better graph, where it works.
            export = convert(plain_arrays=False)
        except ExportError as error:
            _log.info("Trying again with TensorArrays as plain tensors: %s", error)
        else:
            if _stacks_in_a_loop(export.model) and not are_written_in_order(simplified):
                with contextlib.suppress(ExportError):
                    return convert(plain_arrays=True)
            return export
    return convert(plain_arrays=True)


def _stacks_in_a_loop(model: ir.Model) -> bool:
    """Whether some Loop has scan outputs, which have a row for each turn that it takes."""
    return any(node.op_type == "Loop" and len(node.outputs) > len(node.inputs) - 2 for node in model.graph.all_nodes())


def _convert(
    graph: Graph, inputs: list[str], outputs: list[str], frozen: Frozen, opset: int, steps: Collection[str]
) -> Export:
    with tf.Graph().as_default() as imported, repairs.applied(frozen.tables, with_fusion=FUSION in steps):
        tf.graph_util.import_graph_def(graph.pruned([*inputs, *outputs]).to_proto(), name="")
        converted = tfonnx.process_tf_graph(imported, opset=opset, input_names=inputs, output_names=outputs)
        return as_export(converted, steps)


def as_export(converted: Any, steps: Collection[str]) -> Export:
    plain = ir.from_proto(converted.make_model(""))
    if OPTIMISER not in steps or _is_left_to_our_optimiser(plain):
        return Export(plain)
    # Catching errors would copy the graph before each pass. A retry costs less.
    return Export(ir.from_proto(optimizer.optimize_graph(converted, catch_errors=False).make_model("")), plain)


def _is_left_to_our_optimiser(model: ir.Model) -> bool:
    """Whether to skip tf2onnx's optimiser, which is slow and helps only with loops, shapes and narrow types."""
    nodes = list(model.graph)
    is_plain = all(not bodies_of(node) and node.op_type not in _BETTER_WITH_TF2ONNX for node in nodes)
    is_float32 = not any(value.dtype == ir.DataType.FLOAT16 for node in nodes for value in node.outputs)
    return is_plain and is_float32 and len(nodes) > _QUICK_TO_OPTIMISE


def _refusal(error: Exception, graph: Graph) -> ExportError:
    if isinstance(error, repairs.NodeError):
        return ExportError("unsupported_op", f"The exporter cannot convert {error}", CUT_IT_OFF)
    loops = [f"{node.op} at {node.name}" for node in graph if node.op in ("LoopCond", *WHILES)]
    suspects = f" Its loops are the likely cause: {listed(loops)}." if loops else ""
    return ExportError(
        "unsupported_op", f"The exporter cannot convert this graph: {gist(error).rstrip('.')}.{suspects}", CUT_IT_OFF
    )
