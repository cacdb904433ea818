"""The reference for a graph: the upload in TensorFlow, restored by its own saver, with its switches fed."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import Array, RunError
from modelkiln.conversion.sources.tensorflow.graph.edits.branches import with_values
from modelkiln.conversion.sources.tensorflow.graph.edits.freezing import drop_side_effects
from modelkiln.conversion.sources.tensorflow.graph.plan import Plan
from modelkiln.conversion.sources.tensorflow.graph.reading import tables
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import refuse_unsafe
from modelkiln.conversion.sources.tensorflow.graph.reading.variables import Weights
from modelkiln.conversion.sources.tensorflow.graph.running.restoring import add_restorers
from modelkiln.conversion.sources.tensorflow.graph.running.session import Session
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import shape_of
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import PLACEHOLDERS, TABLES, VARIABLES

_FOLDED = (
    "Branches and assertions that inference does not need were removed, since TensorFlow cannot run the graph "
    "with them as it is."
)

_log = logging.getLogger(__name__)


class Original:
    def __init__(
        self,
        upload: Graph,
        planned: Graph,
        plan: Plan,
        weights: Weights,
        assets: Mapping[str, str],
        found: FoundModel,
        seconds: float,
    ) -> None:
        """`planned` is the fallback for an `upload` whose unused branches cannot be imported or need feeding."""
        self._plan, self._weights, self._assets, self._found, self._seconds = plan, weights, assets, found, seconds
        self._inputs = {name for name in planned.ancestors(plan.outputs) if planned.nodes[name].op in PLACEHOLDERS}
        self.changes = plan.reference_changes()
        try:
            if not plan.edited_nodes <= upload.nodes.keys():
                raise RunError("the nodes to bypass are inside a branch")
            upload = upload.copy()
            plan.edit(upload)
            self._start(upload, plan.values)
        except (RunError, ModelkilnError) as error:
            _log.info("The graph cannot be run with all of its branches: %s", error)
            self.changes.append(_FOLDED)
            planned = planned.copy()
            drop_side_effects(planned)
            try:
                self._start(planned, {})
            except RunError as refusal:
                message = f"TensorFlow cannot load {found.main.name}: {refusal}"
                hint = "Save it again with the TensorFlow that made it, as a frozen graph or a SavedModel."
                raise ModelkilnError("corrupt_model", message, hint) from refusal

    def _start(self, graph: Graph, values: Mapping[str, Array]) -> None:
        for name, value in values.items():
            if graph.nodes[name].op in VARIABLES:  # A flag kept in a variable cannot be fed.
                graph = with_values(graph, {name: value})
        running = graph.pruned(self._plan.outputs)
        fed = {
            name: value for name, value in values.items() if name in running.nodes and running.nodes[name].op != "Const"
        }
        for node in running:
            if node.op in PLACEHOLDERS and node.name not in self._inputs and node.name not in fed:
                if shape_of(node.attr["shape"].shape):
                    raise RunError(f"it also needs {node.name}")
                # A setting of a branch that never runs, such as a drop rate. TensorFlow wants it fed all the same.
                fed[node.name] = np.zeros((), tf.as_dtype(node.attr["dtype"].type).as_numpy_dtype)
        self._values = {f"{name}:0": value for name, value in fed.items()}
        variables = [node.name for node in running if node.op in VARIABLES]
        self._weights.require(variables)
        restorers = add_restorers(graph, variables, self._weights)
        fillers = [
            tables.filler_of(graph, node.name, self._assets, self._found) for node in running if node.op in TABLES
        ]
        setup = [node.name for node in (*restorers, *fillers)]
        graph = graph.pruned([*self._plan.outputs, *setup])
        refuse_unsafe(graph, vetted=[*fillers, *(graph.producer(node.input[1]) for node in restorers)])
        self._session = Session(graph, self._seconds)
        self._session.execute(setup)

    def run(self, tensors: Sequence[str], feed: Mapping[str, Array]) -> list[Array]:
        return self._session.run(tensors, {**self._values, **feed})

    def table(self, name: str) -> tables.Table:
        return self._session.table(name)
