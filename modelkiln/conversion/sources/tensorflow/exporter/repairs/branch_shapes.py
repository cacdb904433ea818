"""The shapes inside a branch. tf2onnx gives a branch the condition's shape as its first, and so loses them all."""

from collections.abc import Callable
from typing import Any


def without_conditions(read_nodes: Callable[..., Any]) -> Callable[..., Any]:
    """Mend tf2onnx's reader of a graph, whose last result has the shapes of each function's arguments."""

    def read(graph: Any, *arguments: Any) -> Any:
        results = read_nodes(graph, *arguments)
        for node in (node for node in graph.get_operations() if node.type in ("If", "StatelessIf")):
            for branch in ("then_branch", "else_branch"):
                results[-1][node.get_attr(branch).name] = [tensor.shape for tensor in node.inputs[1:]]
        return results

    return read
