"""Our repairs to tf2onnx. Each module mends one kind of fault, and says what tf2onnx gets wrong."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from tf2onnx import graph, handler, shape_inference, tf_loader, tf_utils, tfonnx, utils
from tf2onnx.optimizer import TransposeOptimizer
from tf2onnx.tflite_handlers import tfl_math, tfl_nn

from modelkiln.contract.errors import gist
from modelkiln.conversion.sources.tensorflow.exporter.repairs import (  # noqa: F401  Importing them registers their handlers.
    broadcasting,
    complex_numbers,
    convolution,
    counting,
    cropping,
    cudnn,
    division,
    einsum,
    empty_tensors,
    fourier,
    functions,
    integers,
    lookup,
    nearest,
    pooling,
    quantisation,
    quantised_tensors,
    ranks,
    resizing,
    segments,
    selection,
    slicing,
    sparse,
    speech_features,
    strings,
    suppression,
    tails,
    tflite,
    tflite_operators,
)
from modelkiln.conversion.sources.tensorflow.exporter.repairs.bias import only_along_channels
from modelkiln.conversion.sources.tensorflow.exporter.repairs.branch_shapes import without_conditions
from modelkiln.conversion.sources.tensorflow.exporter.repairs.control_flow import cautious_about_merges, innermost_first
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import HANDLERS, Site
from modelkiln.conversion.sources.tensorflow.graph.reading.tables import Table

__all__ = ["HANDLERS", "NodeError", "applied"]

_LOOP_REWRITERS = ("rewrite_custom_rnn_cell", "rewrite_generic_loop")
_HARMFUL = (
    "rewrite_dropout",  # Dropout that is still in the graph is meant, and this would quietly switch it off.
    "rewrite_biasadd_with_conv2d",  # It gives a convolution two biases. The optimiser folds biases anyway.
    "rewrite_tfl_rfft",  # It drops an axis, which only its own form of the transform makes up for.
    "rewrite_quantize_and_dequantize",  # It takes any number of bits for eight.
    "rewrite_transpose",  # It takes any order that is computed from a range for the reverse.
)
# Each replaces a pattern of operators with one. The graph is complete without them.
_FUSIONS = (
    *("rewrite_conv2d_with_pad", "rewrite_conv_dilations", "rewrite_flatten"),
    *("rewrite_gemm", "rewrite_layer_normalization", "rewrite_leakyrelu", "rewrite_thresholded_relu"),
    *("rewrite_gru_tf2", "rewrite_single_direction_gru", "rewrite_bi_direction_gru"),
    *("rewriter_lstm_tf2", "rewrite_single_direction_lstm", "rewrite_bi_direction_lstm"),
    "rewrite_tfl_scan_outputs",  # It takes for granted that a loop fills its array, row by row.
)


class NodeError(Exception):
    """A handler's error together with its node, which tf2onnx leaves out."""


@contextlib.contextmanager
def applied(tables: Mapping[str, Table], *, with_fusion: bool) -> Iterator[None]:
    """Patch our repairs into tf2onnx. It has no arguments for them, and its rewriters skip `custom_op_handlers`."""
    stock_mapping = handler.tf_op.create_mapping

    def mapping(opset: int, extra_opsets: Any) -> dict[str, Any]:
        handlers: dict[str, Any] = stock_mapping(opset, extra_opsets)  # Edited in place, since tf2onnx keeps it.
        stock = dict(handlers)
        handlers.update({name: (_handler(name, stock, tables), {}) for name in (*stock, *HANDLERS)})
        return handlers

    serials = itertools.count()

    def stable_hash(node: Any) -> int:
        # tf2onnx walks sets of nodes. Hashed by address, they give another model on each run.
        return int(node.__dict__.setdefault("_serial", next(serials)))

    infer_shape = cautious_about_merges(shape_inference.infer_shape_for_op, in_loops_too=not with_fusion)
    separate_activation = tflite.with_every_activation(tfl_math.separate_fused_activation_function)
    replacements = [
        (handler.tf_op, "create_mapping", mapping),
        (handler.tfl_op, "create_tfl_to_tf_mapping", _tflite_renaming().copy),
        *((module, "separate_fused_activation_function", separate_activation) for module in (tfl_math, tfl_nn)),
        (graph.Node, "__hash__", stable_hash),
        (utils, "INTERNAL_NAME", 1),
        (tf_loader, "tflist_to_onnx", without_conditions(tf_loader.tflist_to_onnx)),
        (tf_utils, "TF_TO_ONNX_DTYPE", tf_utils.TF_TO_ONNX_DTYPE | quantised_tensors.ONNX_TYPES),
        (TransposeOptimizer, "_add_handler", only_along_channels(TransposeOptimizer._add_handler)),
        (shape_inference, "infer_shape_for_op", infer_shape),
        *((tfonnx, name, innermost_first(getattr(tfonnx, name))) for name in _LOOP_REWRITERS),
        *((tfonnx, name, _leave_as_it_is) for name in (*_HARMFUL, *(() if with_fusion else _FUSIONS))),
    ]
    with contextlib.ExitStack() as patches:
        for owner, name, replacement in replacements:
            patches.enter_context(mock.patch.object(owner, name, replacement))
        yield


def _tflite_renaming() -> dict[str, Any]:
    """tf2onnx's first step for TFLite, which renames operators to TensorFlow's. Those that we convert are left out."""
    stock = handler.tfl_op.create_tfl_to_tf_mapping()
    convert_dense, settings = stock["TFL_FULLY_CONNECTED"]
    kept = {name: entry for name, entry in stock.items() if name not in HANDLERS}
    return kept | {
        "TFL_FULLY_CONNECTED": (tflite.keeping_the_bias(convert_dense), settings),
        # It takes an If whose branches have no inputs for one that is converted already.
        "TFL_IF": (stock["TFL_IF"][0], {"tf_op": "StatelessIf"}),
    }


def _handler(operator: str, stock: Mapping[str, Any], tables: Mapping[str, Table]) -> Callable[..., None]:
    def convert(context: Any, node: Any, **_settings: Any) -> None:
        place = f"{operator} at {node.name}"
        try:
            site = Site(context, node, operator, stock, tables)
            (complex_numbers.repair_for(site) or HANDLERS.get(operator, Site.as_stock))(site)
        except NodeError:
            raise
        except Exception as error:
            raise NodeError(f"{place}: {gist(error)}") from error

    return convert


def _leave_as_it_is(_graph: Any, nodes: list[Any]) -> list[Any]:
    return nodes
