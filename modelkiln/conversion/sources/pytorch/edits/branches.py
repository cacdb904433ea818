"""Resolve a script's branches that no input changes, whose other sides the exporter often cannot convert."""

from collections.abc import Sequence
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.analysis.fixed_branches import fixed_branches
from modelkiln.conversion.sources.pytorch.edits.probe import observe


def fix_branches(module: Any, arguments: Sequence[Any]) -> None:
    """A run on `arguments` shows which way each goes."""
    graph = module.forward.graph
    branches = graph.findAllNodes("prim::If")
    if not branches:
        return
    outcomes = dict(zip(branches, observe(module, arguments, [node.input() for node in branches]), strict=True))
    for node, way in fixed_branches(graph, outcomes).items():
        with graph.insert_point_guard(node):
            node.replaceInput(0, graph.insertConstant(way))
    torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]
    torch._C._jit_pass_dce(graph)
