"""Find the first value of state that no saver holds, such as a local variable or one that freezing left out."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.tensorflow.graph.reading.variables import Weights
from modelkiln.conversion.sources.tensorflow.graph.running.session import Session
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import data_inputs, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import PLAIN_ASSIGNMENTS
from modelkiln.conversion.sources.tensorflow.graph.structure.variable_uses import writers

_MAKES_CONSTANTS = {
    *("Cast", "ConcatV2", "Const", "ExpandDims", "Fill", "Identity", "Mul", "OnesLike", "Pack", "Reshape"),
    *("StridedSlice", "Tile", "ZerosLike"),
}


@dataclass(frozen=True)
class Initialiser:
    """A node that assigns a constant to a variable."""

    node: str
    value: Array


def find_initialisers(
    graph: Graph, ends: Collection[str], weights: Weights, context: Context
) -> dict[str, Initialiser]:
    """The initialiser of each unsaved variable that a run of `ends` writes, if all of its initialisers agree."""
    running = graph.pruned(ends)
    found = {}
    for variable in (name for name in writers(running) if not weights.is_meant_to_have(name)):
        assignments = [
            node
            for node in graph
            if node.op in PLAIN_ASSIGNMENTS and node_name(node.input[0]) == variable and node.name not in running.nodes
        ]
        assignments = [
            node for node in assignments if all(each.op in _MAKES_CONSTANTS for each in graph.pruned(node.input[1:]))
        ]
        values = _values(graph, [data_inputs(node)[1] for node in assignments], context.limits.trial_seconds)
        if values and all(np.array_equal(value, values[0]) for value in values):
            found[variable] = Initialiser(assignments[0].name, values[0])
    if found:
        summary = f"Took the initial value of {listed(found)} from the graph's constant initialiser."
        context.findings.record(Edit.inferred("state", summary, "No saver of the graph holds it.", found))
    return found


def _values(graph: Graph, tensors: list[str], seconds: float) -> list[Array]:
    try:
        return Session(graph.pruned(tensors), seconds).run(tensors, {}) if tensors else []
    except RunError:
        return []
