"""Choose among a graph's own weights, checkpoints that were uploaded beside it, and moving averages."""

import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

import numpy as np
import tensorflow as tf

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.recognise.checkpoints import find_checkpoints
from modelkiln.conversion.recognise.found import Checkpoint, FoundModel, Kind
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.tensorflow.graph.reading.variables import Weights
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import VARIABLES
from modelkiln.conversion.sources.weights_choice import Fit, choose_weights


def choose_checkpoint(
    graph: Graph, outputs: Collection[str], own: Weights, found: FoundModel, context: Context
) -> Weights:
    """The weights to convert with: the model's own, or those of a checkpoint beside a SavedModel."""
    beside = _checkpoints_beside(found, context)
    if found.format == "tf_checkpoint" or not (beside or context.options.weights):
        return own
    needed = graph.pruned(outputs)
    variables = [node.name for node in needed if node.op in VARIABLES]
    if not context.options.weights:
        own.require(variables)
    opened: dict[str, Weights] = {}

    def fit_of(checkpoint: Checkpoint) -> Fit:
        try:
            other = own.from_checkpoint(checkpoint, variables, Path(tempfile.mkdtemp(dir=context.scratch)))
            opened[checkpoint.name] = other
            return _fit_of_variables(variables, own, other) if variables else _fit_of_constants(needed, other)
        except ModelkilnError:
            return Fit.UNFIT

    if not variables:
        _record_beside_frozen({each.name: fit_of(each) for each in beside}, found, context)
        return own
    chosen = choose_weights(found.main, beside, fit_of, context)
    if chosen is None:
        return own
    found.also_read.extend(file for file in chosen.parts.values() if file not in found.files)
    return opened[chosen.name]


def _checkpoints_beside(found: FoundModel, context: Context) -> list[Checkpoint]:
    """Unless `weights` names one: the last of each run, less those that are part of a model that was passed over."""
    checkpoints = find_checkpoints(found.others)
    if context.options.weights:
        return [*checkpoints, *filter(None, [found.checkpoint])]
    folders = {file.folder / "variables" for file in found.others if file.kind is Kind.SAVED_MODEL}
    graphs = {file.name for file in found.others if file.kind is Kind.META_GRAPH and context.options.model}
    by_step = sorted(checkpoints, key=lambda each: (len(each.name), each.name))
    last = {re.sub(r"-[0-9]+$", "-", each.name): each for each in by_step}.values()
    return [
        each for each in last if PurePosixPath(each.name).parent not in folders and f"{each.name}.meta" not in graphs
    ]


def _record_beside_frozen(fits: Mapping[str, Fit], found: FoundModel, context: Context) -> None:
    model = found.main.name
    if context.options.weights:
        message = f"{model} has no variables, so it cannot take other weights."
        raise ModelkilnError("invalid_options", message, "Leave `weights` out.")
    for name, fit in fits.items():
        if fit is Fit.SAME:
            summary = f"{name} has the same values as {model} for the weights that both hold."
            context.findings.record(Edit.checked("weights_choice", summary, "Each was compared.", [name]))
        elif fit is Fit.OTHER and not context.options.model:
            summary = (
                f"Used the weights that are frozen into {model}, though {name} has other values for them. Freeze the "
                f"graph again to use those, or name {model} in `model` to confirm this."
            )
            context.findings.record(Edit.assumed("weights_choice", summary, "The two were compared.", [name]))


def _fit_of_variables(variables: list[str], own: Weights, other: Weights) -> Fit:
    is_same = all(own.has(own.location(name).key) for name in variables)
    for name in variables:  # One at a time, to spare memory.
        value = other.read([name])[name]
        is_same = is_same and np.array_equal(value, own.read([name])[name])
    return Fit.SAME if is_same else Fit.OTHER


def _fit_of_constants(graph: Graph, other: Weights) -> Fit:
    """Freezing leaves each weight, or its moving average, as a constant under its variable's name."""
    names = [node.name for node in graph if node.op == "Const" and other.has(node.name)]
    fit, averaged = Fit.SAME if names else Fit.UNFIT, other.having_moving_averages(names)
    averages = other.with_moving_averages(averaged)
    for name in names:
        frozen, value = tf.make_ndarray(graph.nodes[name].attr["value"].tensor), other.read([name])[name]
        if value.shape != frozen.shape:
            return Fit.UNFIT
        if not np.array_equal(value, frozen) and not np.array_equal(averages.read([name])[name], frozen):
            fit = Fit.OTHER
    return fit


def choose_averages(weights: Weights, variables: list[str], is_declared: bool, context: Context) -> Weights:
    """The weights that the graph reads, or their moving averages if the caller asks for those."""
    averaged = weights.having_moving_averages(variables)
    if not context.options.moving_averages:
        if averaged:
            summary = (
                f"Used the weights that the graph reads. The checkpoint also has moving averages of {len(averaged)} of "
                'them; {"moving_averages": true} uses those.'
            )
            evidence = "The graph's own saver restores these."
            edit = Edit.inferred("weights_choice", summary, evidence)
            # Evaluation scripts often restore the averages instead, and the graph does not show that.
            if not (is_declared or context.options.checkpoint or context.options.weights):
                summary += " To confirm this choice, name the checkpoint in `checkpoint`."
                edit = Edit.assumed("weights_choice", summary, evidence)
            context.findings.record(edit)
        return weights
    if not averaged:
        message = "The checkpoint has no ExponentialMovingAverage of any weight that the outputs need."
        raise ModelkilnError("invalid_options", message, "Leave `moving_averages` out.")
    edit = Edit.asked("weights_choice", f"Used the moving averages of {listed(averaged)}.", "moving_averages", averaged)
    context.findings.record(edit.on_both_sides())
    return weights.with_moving_averages(averaged)
