"""Operators outside standard ONNX."""

from collections import defaultdict

import onnx_ir as ir

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Options
from modelkiln.conversion.core.operators import is_standard, label

_PLUGIN_DOMAINS = ("", "trt", "trt.plugins", "tensorrt")
_TO_AN_ENGINE = '{"tensorrt": true, "validation": {"required": false}}'


def why_it_cannot_run(model: ir.Model, options: Options) -> str | None:
    """Raises, unless they may be TensorRT plugins and the caller wants an engine, checked or not."""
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
        "Export it again with standard operators only and without a runtime's own optimisations, "
        "or end it before them with `outputs`."
    )
    if may_be_plugins:
        hint += f" If they are TensorRT plugins, {_TO_AN_ENGINE} builds an engine that is not checked."
    raise ModelkilnError(
        "unsupported_op", f"The model has operators outside standard ONNX: {named}.", hint, operators=places
    )


def may_be_a_plugin(node: ir.Node) -> bool:
    """TensorRT looks any operator that it does not know up among its plugins."""
    is_marked = node.op_type.endswith(("_TRT", "Plugin")) or "plugin_version" in node.attributes
    return not is_standard(node) and (is_marked or node.domain.lower() in _PLUGIN_DOMAINS)
