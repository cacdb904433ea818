"""Our repairs to tf2onnx. Each handler replaces tf2onnx's own for some operators, and says what that gets wrong."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from tf2onnx import graph, handler, tfonnx, utils

from modelkiln.conversion.sources.interface import Effort
from modelkiln.conversion.sources.tensorflow.exporter.repairs import lookup
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import HANDLERS, Site
from modelkiln.conversion.sources.tensorflow.graph.tables import Table

__all__ = ["HANDLERS", "applied", "handlers", "lookup"]

# Each replaces a pattern of operators with one. The graph is complete without them.
_FUSIONS = (
    *("rewrite_biasadd_with_conv2d", "rewrite_conv2d_with_pad", "rewrite_conv_dilations", "rewrite_flatten"),
    *("rewrite_gemm", "rewrite_layer_normalization", "rewrite_leakyrelu", "rewrite_thresholded_relu"),
    *("rewrite_gru_tf2", "rewrite_single_direction_gru", "rewrite_bi_direction_gru"),
    *("rewriter_lstm_tf2", "rewrite_single_direction_lstm", "rewrite_bi_direction_lstm"),
)


def handlers(opset: int, tables: Mapping[str, Table]) -> dict[str, Any]:
    """In the form that `custom_op_handlers` takes."""
    stock = dict(handler.tf_op.create_mapping(opset, None))

    def adapted(operator: str, repair: Callable[[Site], None]) -> Callable[..., None]:
        return lambda context, node, *_rest: repair(Site(context, node, operator, stock, tables))

    return {operator: (adapted(operator, repair), []) for operator, repair in HANDLERS.items()}


@contextlib.contextmanager
def applied(effort: Effort) -> Iterator[None]:
    """The changes that tf2onnx has no argument for."""
    serials = itertools.count()

    def stable_hash(node: Any) -> int:
        # tf2onnx walks sets of nodes. Hashed by address, they give another model on each run.
        return int(node.__dict__.setdefault("_serial", next(serials)))

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(graph.Node, "__hash__", stable_hash))
        patches.enter_context(mock.patch.object(utils, "INTERNAL_NAME", 1))
        # Dropout that is left in the graph is meant, and this would quietly switch it off.
        for name in ("rewrite_dropout", *(_FUSIONS if effort is Effort.LITERAL else ())):
            patches.enter_context(mock.patch.object(tfonnx, name, _leave_as_it_is))
        yield


def _leave_as_it_is(_graph: Any, nodes: list[Any]) -> list[Any]:
    return nodes
