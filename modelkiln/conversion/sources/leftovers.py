"""Refuse an export in which the exporter has left operators of its own."""

import onnx_ir as ir

from modelkiln.contract.errors import listed
from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.core.operators import is_standard, label
from modelkiln.conversion.passes import ComplexToRealPass, InlinePass


def refuse_leftovers(model: ir.Model, hint: str) -> None:
    """Put functions and complex tensors in terms of standard operators, and refuse any other that remains."""
    InlinePass()(model)
    ComplexToRealPass()(model)
    if leftovers := [node for node in model.graph.all_nodes() if not is_standard(node)]:
        places = listed(f"{node.op_type} at {label(node)}" for node in leftovers)
        message = f"These operators cannot be converted to ONNX as this graph uses them: {places}."
        raise ExportError("unsupported_op", message, hint, nodes=[label(node) for node in leftovers])
