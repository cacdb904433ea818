"""Operators outside standard ONNX."""

from collections import defaultdict

import onnx_ir as ir

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Options
from modelkiln.conversion.core.operators import is_standard, label, may_be_a_plugin

_TO_AN_ENGINE = '{"tensorrt": true, "validation": {"required": false}}'


def why_it_cannot_run(model: ir.Model, options: Options) -> str | None:
    """A sentence on the model's plugin operators, if the caller wants an unchecked engine. Other operators raise."""
    custom = [node for node in model.graph.all_nodes() if not is_standard(node)]
    if not custom:
        return None
    places = defaultdict(list)
    for node in custom:
        places[f"{node.domain}::{node.op_type}".removeprefix("::")].append(label(node))
    named = "; ".join(f"{operator} (at {listed(where, limit=3)})" for operator, where in places.items())
    may_be_plugins = all(map(may_be_a_plugin, custom))
    if may_be_plugins and options.engine and not options.validation.required:
        return f"Only TensorRT can run its plugin operators: {named}."
    hint = (
        "Export the model again with standard operators only and without a runtime's own optimisations, "
        "or cut it before those operators with `outputs`."
    )
    if may_be_plugins:
        hint += f" If they are TensorRT plugins, {_TO_AN_ENGINE} builds an engine that is not checked."
    raise ModelkilnError(
        "unsupported_op", f"The model has operators outside standard ONNX: {named}.", hint, operators=places
    )
