"""Add nodes to a TorchScript graph, and replace them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from modelkiln.conversion.core.errors import ExportError


def all_nodes(block: Any) -> list[Any]:
    """The nodes of a graph or a block, each followed by those inside it."""
    nested = ([node, *(inner for body in node.blocks() for inner in all_nodes(body))] for node in block.nodes())
    return [node for nodes in nested for node in nodes]


def as_value(graph: Any, argument: Any) -> Any:
    return argument if isinstance(argument, torch.Value) else graph.insertConstant(argument)


def insert(graph: Any, operator: str, *arguments: Any) -> Any:
    """Call an operator at the insertion point. Arguments may be constants, and those with defaults may be left out."""
    return graph.insert(
        operator if "::" in operator else f"aten::{operator}", [as_value(graph, each) for each in arguments]
    )


def insert_list(graph: Any, tensors: Sequence[Any]) -> Any:
    node = graph.insertNode(graph.create("prim::ListConstruct", [as_value(graph, each) for each in tensors]))
    return node.output().setType(torch.ListType.ofTensors())


def insert_node(graph: Any, kind: str, arguments: Sequence[Any], results: int) -> list[Any]:
    """Add a node with several tensors for results. It takes every argument of its schema."""
    node = graph.insertNode(graph.create(kind, [as_value(graph, each) for each in arguments], results))
    return [value.setType(torch.TensorType.get()) for value in node.outputs()]


def replace(node: Any, *results: Any) -> None:
    for old, new in zip(node.outputs(), results, strict=True):
        old.replaceAllUsesWith(new)
    node.destroy()


@contextlib.contextmanager
def after(graph: Any, node: Any) -> Iterator[Any]:
    """Insert after a node. Yields a marker that follows the new nodes, for `replaceAllUsesAfterNodeWith`."""
    marker = graph.create("prim::Constant", []).insertAfter(node)
    with graph.insert_point_guard(marker):
        yield marker
    marker.destroy()


def refusal(node: Any, why: str, hint: str) -> ExportError:
    message = f"{node.kind()} cannot be converted to ONNX: {why}."
    return ExportError("unsupported_op", message, hint, operators={node.kind(): []})


def is_tensor(value: Any) -> bool:
    return isinstance(value.type(), torch.TensorType)
