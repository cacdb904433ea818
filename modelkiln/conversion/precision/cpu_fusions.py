"""Fuse a transformer for ONNX Runtime, as far as that changes none of its results."""

import logging
from collections import Counter
from collections.abc import Callable

import onnx_ir as ir

from modelkiln.conversion.core.operators import is_standard
from modelkiln.conversion.passes import FuseTransformerPass, RemoveUnusedNodesPass

_log = logging.getLogger(__name__)


def with_fusions(model: ir.Model, as_exported: ir.Model, fault_of: Callable[[ir.Model], str | None]) -> ir.Model:
    """The model with all fusions, else without that of attention, which reads a mask in its own way, else as it is.

    The pattern for attention is that of an export, and our own optimisations change it.
    """
    if not {"Softmax", "MatMul"} <= {node.op_type for node in model.graph}:
        return model
    for with_attention, start in ((True, _with_the_ends_of(model, as_exported)), (False, model)):
        try:
            fused = FuseTransformerPass(with_attention=with_attention)(start).model
        except MemoryError:
            raise
        except Exception:  # The optimiser raises whatever it trips over.
            _log.exception("The transformer could not be fused")
            continue
        operators = fused_operators(fused)
        if not ("Attention" in operators if with_attention else operators):
            continue
        if not (fault := fault_of(fused)):
            fused.producer_name, fused.producer_version = model.producer_name, model.producer_version
            return fused
        _log.info("Left out the fusions %s: %s", operators, fault)
    return model


def _with_the_ends_of(model: ir.Model, as_exported: ir.Model) -> ir.Model:
    """A copy of the export, with the inputs and outputs that the delivered model declares."""
    copy = as_exported.clone()
    copy.graph.outputs[:] = copy.graph.outputs[: len(model.graph.outputs)]
    for own, other in zip(*((*each.graph.inputs, *each.graph.outputs) for each in (copy, model)), strict=True):
        own.shape = other.shape
    return RemoveUnusedNodesPass()(copy).model


def fused_operators(model: ir.Model) -> dict[str, int]:
    return dict(Counter(node.op_type for node in model.graph.all_nodes() if not is_standard(node)))
