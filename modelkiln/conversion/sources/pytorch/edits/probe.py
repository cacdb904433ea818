"""See what values inside a TorchScript graph hold when it runs."""

from collections.abc import Sequence
from typing import Any

import torch


def observe(module: Any, arguments: Sequence[Any], values: Sequence[Any]) -> list[list[Any]]:
    """For each value, its contents at each time that it is computed. The graph is left as it was."""
    graph, added = module.forward.graph, []
    for value in values:
        element = torch.TensorType.get() if isinstance(value.type(), torch.TensorType) else value.type()
        seen = graph.prependNode(graph.create("prim::ListConstruct", []))
        seen.output().setType(torch.ListType(element))
        append = graph.create("aten::append", [seen.output(), value])
        append.output().setType(seen.output().type())
        if value.node().kind() == "prim::Param":
            append.insertBefore(next(use.user for use in value.uses() if use.user is not append))
        else:
            append.insertAfter(value.node())
        graph.registerOutput(seen.output())
        added += [seen, append]
    copy = graph.copy()
    for _ in values:
        graph.eraseOutput(1)
    for node in reversed(added):
        node.destroy()
    copy.makeMultiOutputIntoTuple()
    return list(run_graph(copy, module, arguments)[1:])


def run_graph(graph: Any, module: Any, arguments: Sequence[Any]) -> Any:
    """Run a graph as the module's method. A call of the module itself would keep its graph for all later calls."""
    function = torch._C._create_function_from_graph("probe", graph)
    with torch.no_grad(), torch.jit._fuser.optimized_execution(False):
        return function(module._c, *arguments)
