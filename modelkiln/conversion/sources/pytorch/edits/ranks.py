"""Resolve a script's tests of rank, whose other branches the exporter cannot convert."""

from collections.abc import Sequence
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.edits.probe import observe

_MOST_ROUNDS = 8


def fix_ranks(module: Any, arguments: Sequence[Any]) -> None:
    """Make a constant of each rank that a run on `arguments` asks for, and drop the branches that this rules out."""
    graph, passes = module.forward.graph, torch._C
    for _ in range(_MOST_ROUNDS):
        # A rank inside a branch is asked again once that branch is known to be taken.
        ranks = [node.output() for node in graph.nodes() if node.kind() == "aten::dim"]
        if not ranks or not (graph.findNode("prim::If") or graph.findNode("prim::Loop")):
            return
        for value, (rank,) in zip(ranks, observe(module, arguments, ranks), strict=True):
            with graph.insert_point_guard(value.node()):
                value.replaceAllUsesWith(graph.insertConstant(rank))
            value.node().destroy()
        passes._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]
        passes._jit_pass_constant_loop_unrolling(graph)  # type: ignore[attr-defined]
        passes._jit_pass_remove_mutation(graph)
        passes._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]
