"""Set training switches from what they do."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.analysis.batch_norm import uses_batch_statistics
from modelkiln.conversion.sources.tensorflow.graph.analysis.dropout import find_dropouts
from modelkiln.conversion.sources.tensorflow.graph.edits.branches import evaluate, predicate_of, with_values
from modelkiln.conversion.sources.tensorflow.graph.edits.dropout import bypass_dropouts
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name, shape_of
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import (
    GATES,
    PLACEHOLDERS,
    RANDOM,
    VARIABLES,
    writes_variable,
)

_SETTABLE = {"PlaceholderWithDefault", *PLACEHOLDERS, *VARIABLES}
_MEANS_TESTING = re.compile(r"test|infer|eval|determin|predict|deploy|freeze|frozen", re.IGNORECASE)
_MEANS_TRAINING = re.compile(r"train|learning_phase|drop", re.IGNORECASE)


@dataclass(frozen=True)
class Setting:
    """The value that a switch needs for inference, and why."""

    value: Array
    reason: str
    is_a_guess: bool = False


def find_flags(graph: Graph) -> list[str]:
    """Scalars that choose a branch, with no help from the data."""
    flags: set[str] = set()
    for predicate in {graph.origin(tensor, GATES) for node in graph if (tensor := predicate_of(node))}:
        sources = [graph.nodes[name] for name in _settable_behind(graph, predicate)]
        if all(_is_scalar(node) for node in sources):
            flags.update(node.name for node in sources if node.op not in VARIABLES or _dtype(node) == tf.bool)
    return sorted(flags)


def find_dropout_amounts(graph: Graph) -> set[str]:
    """Placeholders that say how much dropout drops."""
    sources = {name for dropout in find_dropouts(graph) for name in _settable_behind(graph, dropout.amount)}
    return {name for name in sources if graph.nodes[name].op not in VARIABLES and _dtype(graph.nodes[name]).is_floating}


def choose_settings(graph: Graph, outputs: Collection[str], left_to_caller: Collection[str]) -> dict[str, Setting]:
    """The value that each switch needs for inference, by node name."""
    graph = graph.pruned(outputs)
    amounts = find_dropout_amounts(graph)
    settings: dict[str, Setting] = {}
    flags = [name for name in find_flags(graph) if name not in amounts and name not in left_to_caller]
    # Those that show what they are go first, since fixing them may make the others irrelevant.
    for decide in (_setting_by_effect, _setting_by_name):
        found = {name: decide(graph, name, outputs) for name in flags if name in graph.nodes and name not in settings}
        chosen = {name: setting for name, setting in found.items() if setting}
        settings |= chosen
        graph = with_values(graph, {name: setting.value for name, setting in chosen.items()}).pruned(outputs)
    for name in sorted(amounts - set(left_to_caller)):
        if name in graph.nodes and (setting := _amount_setting(graph, name)):
            settings[name] = setting
    return settings


def _settable_behind(graph: Graph, tensor: str) -> set[str]:
    def inputs(name: str) -> list[str]:
        node = graph.nodes[name]
        sources = [] if node.op in _SETTABLE else data_inputs(node)
        return [node_name(source) for source in (sources[:1] if node.op in GATES else sources)]

    return {name for name in reach([node_name(tensor)], inputs) if graph.nodes[name].op in _SETTABLE}


def _dtype(node: Node) -> tf.DType:
    return tf.as_dtype(node.attr["dtype"].type)


def _is_scalar(node: Node) -> bool:
    shape = shape_of(node.attr["shape"].shape)
    return not shape and _dtype(node) != tf.string


def _off_and_on(node: Node) -> list[Array]:
    return [np.array(value, _dtype(node).as_numpy_dtype) for value in (0, 1)]


def _setting_by_effect(graph: Graph, name: str, outputs: Collection[str]) -> Setting | None:
    off, on = _off_and_on(graph.nodes[name])
    when_off, when_on = (_training_signs(with_values(graph, {name: value}), outputs) for value in (off, on))
    reason = "the other value turns on dropout, noise, batch statistics or updates"
    return Setting(off if when_off < when_on else on, reason) if when_off != when_on else None


def _setting_by_name(graph: Graph, name: str, outputs: Collection[str]) -> Setting | None:
    node = graph.nodes[name]
    if _dtype(node) != tf.bool:
        return None  # A number that the caller chooses, such as a size or a threshold.
    off, on = _off_and_on(node)
    without_dropout = graph.copy()
    bypass_dropouts(without_dropout, find_dropouts(graph))
    if name not in without_dropout.ancestors(outputs):
        return Setting(off, "it only affects dropout")
    testing, training = _MEANS_TESTING.search(name), _MEANS_TRAINING.search(name)
    if bool(testing) != bool(training):
        return Setting(on if testing else off, "its name suggests so, though neither branch shows training", True)
    if node.op not in PLACEHOLDERS:
        return None  # Its default or stored value stands.
    raise ModelkilnError(
        "needs_options",
        f"{name}:0 chooses between two computations, and nothing shows which of them is for inference.",
        "Fix it with `constants`, or list it in `inputs` to keep it as an input.",
        suggested_options=[{"constants": {name: False}}, {"constants": {name: True}}, {"inputs": [f"{name}:0"]}],
    )


def _training_signs(graph: Graph, outputs: Collection[str]) -> float:
    if not all(node_name(output) in graph.nodes for output in outputs):
        return float("inf")  # With this value the outputs are never computed.
    live = graph.pruned(outputs)
    signs = sum(
        node.op in RANDOM or writes_variable(node.op) or uses_batch_statistics(live, node) for node in live.all_nodes()
    )
    # A flag may choose between two amounts for one dropout.
    amounts = ((evaluate(live, dropout.amount), dropout.amount_when_off) for dropout in find_dropouts(live))
    return int(signs) + sum(amount is not None and bool((amount != off).any()) for amount, off in amounts)


def _amount_setting(graph: Graph, name: str) -> Setting | None:
    dropouts = [dropout for dropout in find_dropouts(graph) if name in _settable_behind(graph, dropout.amount)]
    for number, meaning in ((1, "a keep probability"), (0, "a drop rate")):
        value = np.array(number, _dtype(graph.nodes[name]).as_numpy_dtype)
        fixed = with_values(graph, {name: value})
        live = [dropout for dropout in dropouts if dropout.node in fixed.nodes]
        if dropouts and all(evaluate(fixed, dropout.amount) == dropout.amount_when_off for dropout in live[:1]):
            return Setting(value, f"it is {meaning} of dropout")
    return None
