"""Spell out what pad_packed_sequence() does. The exporter keeps the length of the input, and pads with zeros."""

import functools
from typing import Any

import torch

_SNIPPETS = """
def widened(lengths: Tensor):
    return lengths.to(4)

def longest(lengths: Tensor):
    return int(lengths.max())

def padded_batch_first(steps: Tensor, lengths: Tensor, total: int, padding: float):
    times = torch.arange(total, dtype=4)
    is_padding = times.reshape(-1, 1, 1) >= lengths.reshape(1, -1, 1)
    return steps.permute(1, 0, 2).index_select(0, times).masked_fill(is_padding, padding).permute(1, 0, 2)

def padded(steps: Tensor, lengths: Tensor, total: int, padding: float):
    return padded_batch_first(steps.permute(1, 0, 2), lengths, total, padding).permute(1, 0, 2)
"""


def spell_out_padding(graph: Any) -> None:
    for node in graph.findAllNodes("aten::_pad_packed_sequence"):
        (_, batch_sizes, is_batch_first, padding, total), (steps, lengths) = node.inputs(), node.outputs()
        following = graph.create("prim::Constant", []).insertAfter(node)
        with graph.insert_point_guard(following):
            (wide,) = graph.insertGraph(_snippets().widened.inlined_graph, [lengths])  # The exporter has int32.
            if _is_the_length_of(total, batch_sizes):
                (total,) = graph.insertGraph(_snippets().longest.inlined_graph, [wide])
            snippet = _snippets().padded_batch_first if is_batch_first.toIValue() else _snippets().padded
            (result,) = graph.insertGraph(snippet.inlined_graph, [steps, wide, total, padding])
        steps.replaceAllUsesAfterNodeWith(following, result)
        lengths.replaceAllUsesAfterNodeWith(following, wide)
        following.destroy()


def _is_the_length_of(number: Any, tensor: Any) -> bool:
    node = number.node()
    if node.kind() in ("aten::Int", "prim::NumToTensor"):
        return _is_the_length_of(node.inputsAt(0), tensor)
    return node.kind() == "aten::size" and node.inputsAt(0) is tensor


@functools.cache
def _snippets() -> Any:
    return torch.jit.CompilationUnit(_SNIPPETS)
