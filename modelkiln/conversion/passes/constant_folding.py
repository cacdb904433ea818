"""Fold constants and batch norms, and cancel transposes."""

import logging
from pathlib import Path

import onnx_ir as ir
import onnxruntime

from modelkiln.contract.steps import data_file
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.onnx_runner import open_session, session_settings
from modelkiln.conversion.core.operators import is_standard
from modelkiln.conversion.passes.node_rewrite import NodeRewritePass

_MOST_GROWTH = 0.1
_SMALL_RESULT_BYTES = 128  # A shape or a list of axes, which takes less room than the node that makes it.
# These prepare a quantised model for ONNX Runtime's own kernels, and change its rounding or its form.
_FOR_QUANTISED_KERNELS = ("DoubleQDQPairsRemover", "QDQPropagationTransformer", "WeightBiasQuantization")

_log = logging.getLogger(__name__)


class ConstantFoldingPass(ir.passes.FunctionalPass):
    """Run ONNX Runtime's basic optimiser, the only level that keeps to standard operators.

    onnxscript's optimiser folds too, but cancels only adjacent transposes, and a channels-last model has others.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        folded = _folded_within_the_size_limit(model)
        return ir.passes.PassResult(folded or model.clone(), modified=folded is not None)


class CastLikeToCastPass(NodeRewritePass):
    """Replace CastLike with Cast. A constant that is cast like an input would count as depending on that input."""

    operators = ("CastLike",)
    enters_subgraphs = True

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        if (like := node.inputs[1]) is None or not like.dtype:
            return False
        node.op_type = "Cast"
        node.attributes.add(ir.AttrInt64("to", like.dtype))
        node.resize_inputs(1)
        return True


def _folded_within_the_size_limit(model: ir.Model) -> ir.Model | None:
    saved = onnx_files.save_draft(model)
    weights, size = onnx_files.weight_bytes(model), onnx_files.draft_size(model, saved)
    room = int(_MOST_GROWTH * size)
    skipped = [*_FOR_QUANTISED_KERNELS, *(["MatMulAddFusion"] if _has_stacked_products(model) else [])]
    for largest_result in (
        4 * size + 2**24,
        *sorted({max(room, _SMALL_RESULT_BYTES), _SMALL_RESULT_BYTES}, reverse=True),
    ):
        try:
            folded = _folded(saved, skipped, largest_result)
        except RunError as error:
            _log.info("The graph is not folded: %s", error)
            return None
        if not all(map(_is_portable, folded.graph.all_nodes())):
            _log.info("The graph is not folded, since the result would suit only ONNX Runtime.")
            return None
        if onnx_files.weight_bytes(folded) <= weights + room:
            return folded
    return None


def _folded(saved: Path, skipped: list[str], largest_result: int) -> ir.Model:
    path, settings = onnx_files.new_path(), session_settings()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.optimized_model_filepath = str(path)
    settings.enable_cpu_mem_arena = False
    entries = {
        "optimization.disable_specified_optimizers": ";".join(skipped),
        "session.disable_prepacking": 1,
        "session.optimized_model_external_initializers_file_name": data_file(path.name),
        "session.optimized_model_external_initializers_min_size_in_bytes": onnx_files.INLINE_BYTES,
        "optimization.constant_folding_max_output_size_in_bytes": largest_result,
    }
    for key, value in entries.items():
        settings.add_session_config_entry(key, str(value))
    open_session(saved, settings)
    return onnx_files.load(path)


def _has_stacked_products(model: ir.Model) -> bool:
    """Whether a MatMul has more than two axes. Fusing it with its bias would wrap a Gemm in two reshapes."""
    operands = (node.inputs[0] for node in model.graph.all_nodes() if node.op_type == "MatMul")
    return any(value is None or value.shape is None or len(value.shape) > 2 for value in operands)


def _is_portable(node: ir.Node) -> bool:
    """Whether any runtime wants the node. ONNX Runtime adds casts round half-precision nodes that it cannot run."""
    return is_standard(node) and not str(node.name).startswith("InsertedPrecisionFreeCast")
