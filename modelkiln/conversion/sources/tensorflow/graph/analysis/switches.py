"""Set training switches from what they do."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import tensorflow as tf

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.analysis.dropout import find_dropouts, is_off
from modelkiln.conversion.sources.tensorflow.graph.analysis.flag_names import value_for_inference
from modelkiln.conversion.sources.tensorflow.graph.analysis.training_signs import training_signs
from modelkiln.conversion.sources.tensorflow.graph.edits.branches import SELECTS, evaluate, predicate_of, with_values
from modelkiln.conversion.sources.tensorflow.graph.edits.dropout import bypass_dropouts
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name, shape_of
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import GATES, PLACEHOLDERS, VARIABLES
from modelkiln.conversion.sources.tensorflow.graph.structure.training_nodes import Dropout
from modelkiln.conversion.sources.tensorflow.graph.structure.variable_uses import writers

_SETTABLE = {"PlaceholderWithDefault", *PLACEHOLDERS, *VARIABLES}
_MAX_JOINT_AMOUNTS = 3


@dataclass(frozen=True)
class Setting:
    """The value that a switch needs for inference, and why."""

    value: Array
    reason: str
    is_a_guess: bool = False


def find_flags(graph: Graph) -> list[str]:
    """Scalars that choose a branch, with no help from the data."""
    flags: set[str] = set()
    uses = {(graph.origin(tensor, GATES), node.op in SELECTS) for node in graph if (tensor := predicate_of(node))}
    for predicate, is_elementwise in uses:
        sources = [graph.nodes[name] for name in _settable_behind(graph, predicate)]
        if all(_is_scalar(node, is_elementwise) for node in sources):
            flags.update(node.name for node in sources if node.op not in VARIABLES or not _dtype(node).is_floating)
    return sorted(flags)


def find_dropout_amounts(graph: Graph) -> set[str]:
    """Placeholders that say how much dropout drops."""
    sources = {name for dropout in find_dropouts(graph) for name in _amounts_of(graph, dropout)}
    return {name for name in sources if _dtype(graph.nodes[name]).is_floating}


def choose_settings(
    graph: Graph, outputs: Collection[str], left_to_caller: Collection[str], declared: Collection[str]
) -> dict[str, Setting]:
    """The value that each switch needs for inference, by node name. No guess is made about a `declared` input."""
    graph = graph.pruned(outputs)
    settings: dict[str, Setting] = {}
    # A flag that the call itself writes is state, such as one that marks the first call.
    excluded = {*find_dropout_amounts(graph), *left_to_caller, *writers(graph)}
    # Those that show what they are go first, since fixing them may make the others irrelevant.
    for decide in (_setting_by_proof, _setting_by_guess):
        while chosen := {
            name: setting
            for name in find_flags(graph)
            if name not in excluded
            and (setting := decide(graph, name, outputs))
            and not (setting.is_a_guess and name in declared)
        }:
            settings |= chosen
            graph = with_values(graph, {name: setting.value for name, setting in chosen.items()}).pruned(outputs)
        excluded.update(declared)
    settings |= _amount_settings(graph, left_to_caller)
    return {name: _doubted_if_shared(graph, name, setting, outputs) for name, setting in settings.items()}


def _settable_behind(graph: Graph, tensor: str) -> set[str]:
    def inputs(name: str) -> list[str]:
        node = graph.nodes[name]
        sources = [] if node.op in _SETTABLE else data_inputs(node)
        return [node_name(source) for source in (sources[:1] if node.op in GATES else sources)]

    return {name for name in reach([node_name(tensor)], inputs) if graph.nodes[name].op in _SETTABLE}


def _dtype(node: Node) -> tf.DType:
    return tf.as_dtype(node.attr["dtype"].type)


def _is_scalar(node: Node, is_elementwise: bool) -> bool:
    """Whether a source of a predicate is a scalar. Real numbers of unknown rank that select elements are data."""
    shape = shape_of(node.attr["shape"].shape)
    if shape is None and is_elementwise and _dtype(node).is_floating:
        return False
    return not shape and _dtype(node) != tf.string


def _off_and_on(node: Node) -> list[Array]:
    shape = [size or 1 for size in shape_of(node.attr["shape"].shape) or []]
    return [np.full(shape, value, _dtype(node).as_numpy_dtype) for value in (0, 1)]


def _setting_by_proof(graph: Graph, name: str, outputs: Collection[str]) -> Setting | None:
    off, on = _off_and_on(graph.nodes[name])
    when_off, when_on = (training_signs(with_values(graph, {name: value}), outputs) for value in (off, on))
    if when_off is None or when_on is None:
        reason = "with the other value the outputs are never computed"
        return Setting(off if when_off else on, reason) if when_off or when_on else None
    if_on, if_off = when_on.proof_of_training(when_off), when_off.proof_of_training(when_on)
    if bool(if_on) != bool(if_off):
        setting = Setting(off if if_on else on, f"the other value turns on {if_on or if_off}")
        if when_on.layers == when_off.layers:
            return setting
        # It may choose between two models, of which one has dropout.
        return replace(
            setting, reason=f"{setting.reason}, but the branches also differ in their layers", is_a_guess=True
        )
    if when_on.dropouts and name not in _without_dropout(graph).ancestors(outputs):
        return Setting(off, "it only affects dropout")
    return None


def _setting_by_guess(graph: Graph, name: str, outputs: Collection[str]) -> Setting | None:
    node = graph.nodes[name]
    if node.op in VARIABLES and _dtype(node) != tf.bool:
        return None  # It may count the steps of training.
    values = _off_and_on(node)
    fixed = [with_values(graph, {name: value}) for value in values]
    when_off, when_on = (training_signs(each, outputs) for each in fixed)
    is_boolean = _dtype(node) == tf.bool
    if not (when_off and when_on) or (not is_boolean and name in fixed[0].ancestors(outputs)):
        return None  # A number that the outputs are computed from, such as a size or a threshold.
    if_on, if_off = when_on.hint_of_training(when_off), when_off.hint_of_training(when_on)
    if bool(if_on) != bool(if_off):
        guess = Setting(values[not if_on], f"the other value turns on {if_on or if_off}, as training would", True)
    elif is_boolean and (named := value_for_inference(name)) is not None:
        guess = Setting(values[named], "its name suggests so, though neither branch shows training", True)
    else:
        return None
    if node.op == "PlaceholderWithDefault" and evaluate(graph, node.input[0]) == guess.value:
        return Setting(guess.value, "that is its default")
    return guess


def _amounts_of(graph: Graph, dropout: Dropout) -> list[str]:
    return sorted(name for name in _settable_behind(graph, dropout.amount) if graph.nodes[name].op not in VARIABLES)


def _amount_settings(graph: Graph, left_to_caller: Collection[str]) -> dict[str, Setting]:
    """Values under which every dropout that they control keeps everything."""
    amounts = {dropout: _amounts_of(graph, dropout) for dropout in find_dropouts(graph)}
    settings: dict[str, Setting] = {}
    for names in sorted({tuple(names) for names in amounts.values()}, key=lambda names: (len(names), names)):
        free = [name for name in names if name not in settings]
        if not 0 < len(free) <= _MAX_JOINT_AMOUNTS or any(name in left_to_caller for name in free):
            continue
        chosen = {name: setting.value for name, setting in settings.items()}
        controlled = [dropout for dropout, own in amounts.items() if own and {*own} <= {*names}]
        for values in product(*(_off_and_on(graph.nodes[name]) for name in free)):
            tried = dict(zip(free, values, strict=True))
            fixed = with_values(graph, chosen | tried)
            if all(is_off(fixed, dropout) for dropout in controlled if dropout.node in fixed.nodes):
                settings |= {name: Setting(value, "dropout then keeps everything") for name, value in tried.items()}
                break
    return settings


def _without_dropout(graph: Graph) -> Graph:
    graph = graph.copy()
    bypass_dropouts(graph, find_dropouts(graph))
    return graph


def _doubted_if_shared(graph: Graph, name: str, setting: Setting, outputs: Collection[str]) -> Setting:
    """A number that switches training off may also be a parameter of the model, for which 0 or 1 is a guess."""
    if (
        setting.value.dtype == bool
        or setting.is_a_guess
        or name not in graph.nodes
        or name not in _without_dropout(graph).ancestors(outputs)
    ):
        return setting
    return replace(setting, reason=f"{setting.reason}, but the outputs use it in another way too", is_a_guess=True)
