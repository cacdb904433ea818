"""Rewrite packed sequences as padded ones with lengths, which is what ONNX's recurrent operators take.

The packed data and the batch sizes are spelt out too, for code that reads them. Where none does, they are dropped.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.edits.building import all_nodes, insert, insert_node, replace
from modelkiln.conversion.sources.pytorch.edits.probe import observe

_RECURRENT = {"aten::gru", "aten::lstm", "aten::rnn_relu", "aten::rnn_tanh"}
_SNIPPETS = """
def is_within(lengths: Tensor, count: int):
    return torch.arange(count, dtype=4).unsqueeze(1) < lengths.unsqueeze(0)

def longest(lengths: Tensor):
    return int(lengths.max())

def batch_sizes(lengths: Tensor):
    return is_within(lengths, longest(lengths)).to(4).sum([1])

def lengths_from(batch_sizes: Tensor):
    return is_within(batch_sizes, longest(batch_sizes)).to(4).sum([1])

def packed(steps: Tensor, lengths: Tensor):
    places = is_within(lengths, steps.size(0)).reshape(-1).nonzero().reshape(-1)
    return steps.flatten(0, 1).index_select(0, places)

def unpacked(data: Tensor, lengths: Tensor):
    within = is_within(lengths, longest(lengths))
    return torch.embedding(data, within.reshape(-1).to(4).cumsum(0).reshape_as(within) - 1)

def stretched(steps: Tensor, total: int):
    return steps.index_select(0, torch.arange(total, dtype=4).clamp(max=steps.size(0) - 1))
"""


def packed_ranks(module: Any, arguments: Sequence[Any]) -> dict[Any, int]:
    """The rank of the data that each call of pad_packed_sequence() gets in a run on `arguments`."""
    nodes = module.forward.graph.findAllNodes("aten::_pad_packed_sequence")
    seen = observe(module, arguments, [node.inputsAt(0) for node in nodes]) if nodes else []
    return {node: data[0].dim() for node, data in zip(nodes, seen, strict=True) if data}


def unpack_sequences(graph: Any, ranks: Mapping[Any, int]) -> None:
    """The graph no longer runs in PyTorch afterwards, as the exporter's recurrent layers take padded steps."""
    if not graph.findNode("aten::_pack_padded_sequence"):
        return
    _see_through_tuples(graph)
    rewriter = _Rewriter(graph, ranks)
    for node in all_nodes(graph):
        with graph.insert_point_guard(node):
            rewriter.rewrite(node)
    torch._C._jit_pass_dce(graph)


def _see_through_tuples(graph: Any) -> None:
    """A PackedSequence is one. PyTorch's own pass would flatten the graph's arguments too."""
    for node in all_nodes(graph):
        source = node.inputsAt(0).node() if node.inputsSize() else node
        if node.kind() == "prim::unchecked_cast" and node.input().type() == node.output().type():
            replace(node, node.input())
        elif source.kind() != "prim::TupleConstruct":
            continue
        elif node.kind() == "prim::TupleUnpack":
            replace(node, *source.inputs())
        elif node.kind() == "prim::TupleIndex" and (index := node.inputsAt(1).toIValue()) is not None:
            replace(node, list(source.inputs())[index])


@functools.cache
def _snippets() -> Any:
    return torch.jit.CompilationUnit(_SNIPPETS)


class _Rewriter:
    def __init__(self, graph: Any, ranks: Mapping[Any, int]) -> None:
        self._graph, self._ranks = graph, ranks
        self._steps: dict[Any, Any] = {}  # For packed data: the same as [time, batch, …].
        self._lengths: dict[Any, Any] = {}  # For batch sizes: the length of each sequence.

    def rewrite(self, node: Any) -> None:
        kind, inputs = node.kind(), list(node.inputs())
        if kind == "aten::_pack_padded_sequence":
            self._pack(node, *inputs)
        elif kind == "aten::_pad_packed_sequence":
            self._pad(node, *inputs)
        elif kind in _RECURRENT and "Tensor batch_sizes" in node.schema():
            self._recur(node, *inputs)
        elif kind == "aten::dropout" and inputs[0] in self._steps and inputs[2].toIValue() is False:
            replace(node, inputs[0])
        elif kind == "aten::select" and inputs[0] in self._lengths and inputs[2].toIValue() == 0:
            # The first batch size is the batch's. As a value it would make a shape input of the lengths in TensorRT.
            size = insert(self._graph, "size", self._lengths[inputs[0]], 0)
            replace(node, insert(self._graph, "prim::NumToTensor", size))

    def _pack(self, node: Any, x: Any, lengths: Any, is_batch_first: Any) -> None:
        steps, lengths = self._turned(x, is_batch_first), insert(self._graph, "to", lengths, torch.int64)
        sizes = self._insert("batch_sizes", lengths)
        self._lengths[sizes] = lengths
        replace(node, self._packed(steps, lengths), sizes)

    def _recur(self, node: Any, data: Any, sizes: Any, *others: Any) -> None:
        steps, lengths = self._unpacked(data, sizes)
        narrow = insert(self._graph, "to", lengths, torch.int32)
        outputs, *states = insert_node(self._graph, node.kind(), [steps, narrow, *others], node.outputsSize())
        replace(node, self._packed(outputs, lengths), *states)

    def _pad(self, node: Any, data: Any, sizes: Any, is_batch_first: Any, padding: Any, total: Any) -> None:
        steps, lengths = self._unpacked(data, sizes)
        if _is_the_length_of(total, sizes):
            total = self._insert("longest", lengths)
        is_padding = insert(self._graph, "logical_not", self._insert("is_within", lengths, total))
        for axis in range(self._ranks.get(node, 2) - 1):
            is_padding = insert(self._graph, "unsqueeze", is_padding, 2 + axis)
        padded = insert(self._graph, "masked_fill", self._insert("stretched", steps, total), is_padding, padding)
        replace(node, self._turned(padded, is_batch_first), lengths)

    def _packed(self, steps: Any, lengths: Any) -> Any:
        data = self._insert("packed", steps, lengths)
        self._steps[data] = steps
        return data

    def _unpacked(self, data: Any, sizes: Any) -> tuple[Any, Any]:
        lengths = self._lengths[sizes] if sizes in self._lengths else self._insert("lengths_from", sizes)
        is_as_packed = data in self._steps and not _is_written(data)
        return self._steps[data] if is_as_packed else self._insert("unpacked", data, lengths), lengths

    def _turned(self, x: Any, is_batch_first: Any) -> Any:
        return insert(self._graph, "transpose", x, 0, 1) if is_batch_first.toIValue() else x

    def _insert(self, snippet: str, *inputs: Any) -> Any:
        return self._graph.insertGraph(getattr(_snippets(), snippet).inlined_graph, list(inputs))[0]


def _is_written(data: Any) -> bool:
    return any(use.user.kind().endswith("_") for use in data.uses())


def _is_the_length_of(number: Any, tensor: Any) -> bool:
    node = number.node()
    if node.kind() in ("aten::Int", "prim::NumToTensor"):
        return _is_the_length_of(node.inputsAt(0), tensor)
    return node.kind() == "aten::size" and node.inputsAt(0) is tensor
