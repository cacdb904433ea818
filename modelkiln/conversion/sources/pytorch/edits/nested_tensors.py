"""Rewrite the nested tensors that nn.TransformerEncoder makes of a padded batch, as that batch and its mask."""

from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.edits.building import all_nodes, insert, refusal, replace

_NEST = "aten::_nested_tensor_from_mask"
_MASK_POSITIONS = {"aten::_transformer_encoder_layer_fwd": (18, 19), "aten::_native_multi_head_attention": (9, 12)}
_PADDING_MASK = 1
_STEP_BY_STEP = {"add", "dropout", "gelu", "layer_norm", "linear", "relu", "silu"}
_HINT = "Build nn.TransformerEncoder with enable_nested_tensor=False, and save the model again."


def take_the_nested_path(graph: Any) -> None:
    """A script nests a batch only if its padding is all at the end. The nested path is made to cover both cases."""
    for test in graph.findAllNodes(f"{_NEST}_left_aligned"):
        for nest in [use.user for use in test.inputsAt(0).uses() if use.user.kind() == _NEST]:
            with graph.insert_point_guard(nest):
                nest.replaceInput(2, graph.insertConstant(True))
        with graph.insert_point_guard(test):
            replace(test, graph.insertConstant(True))


def unnest(graph: Any) -> None:
    masks: dict[Any, tuple[Any, Any]] = {}  # For a nested tensor: the steps to hide, and the steps to blank.
    for node in all_nodes(graph):
        nested = next((masks[value] for value in node.inputs() if value in masks), None)
        with graph.insert_point_guard(node):
            if node.kind() == _NEST:
                padded = insert(graph, "clone", node.inputsAt(0))  # The batch itself may have other readers.
                masks[padded] = _masks(graph, node.inputsAt(1), node.inputsAt(2).toIValue())
                replace(node, padded)
            elif nested and node.kind() == "aten::to_padded_tensor":
                replace(node, _padded(graph, nested[1], *node.inputs()))
            elif nested:
                _compute_on_padded(graph, node, nested[0])
                masks[node.outputsAt(0)] = nested


def _masks(graph: Any, keep: Any, is_checked: bool) -> tuple[Any, Any]:
    """Nesting takes as many steps from the start as the mask keeps. If checked, a batch with gaps is only masked."""
    hidden, counted = insert(graph, "logical_not", keep), insert(graph, "to", keep, torch.int64)
    places = insert(graph, "cumsum", insert(graph, "ones_like", counted), 1)
    ended = insert(graph, "gt", places, insert(graph, "sum", counted, [1], True))
    if not is_checked:
        return ended, ended
    gaps = insert(graph, "sum", insert(graph, "to", insert(graph, "logical_and", ended, keep), torch.int64))
    return hidden, insert(graph, "logical_and", hidden, insert(graph, "eq", gaps, 0))


def _compute_on_padded(graph: Any, node: Any, hidden: Any) -> None:
    if any(value.uses() for value in list(node.outputs())[1:]):
        raise refusal(node, "it returns the attention weights of a nested tensor", _HINT)
    if positions := _MASK_POSITIONS.get(node.kind()):
        node.replaceInput(positions[0], hidden)
        node.replaceInput(positions[1], graph.insertConstant(_PADDING_MASK))
    elif node.kind().removeprefix("aten::") not in _STEP_BY_STEP:
        raise refusal(node, "its input is a nested tensor", _HINT)


def _padded(graph: Any, blank: Any, steps: Any, padding: Any, sizes: Any) -> Any:
    result = insert(graph, "masked_fill", steps, insert(graph, "unsqueeze", blank, 2), padding)
    if not sizes.node().mustBeNone():
        return result
    kept = insert(graph, "to", insert(graph, "logical_not", blank), torch.int64)
    longest = insert(graph, "Int", insert(graph, "max", insert(graph, "sum", kept, [1])))
    return insert(graph, "slice", result, 1, 0, longest)
