"""Run a graph as it was uploaded: restored by its own saver, in inference mode, with its switches fed."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import tensorflow as tf

from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.reading.files import GraphFiles
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import refuse_unsafe
from modelkiln.conversion.sources.tensorflow.graph.reading.tables import filler_of
from modelkiln.conversion.sources.tensorflow.graph.running.cudnn import use_stand_ins
from modelkiln.conversion.sources.tensorflow.graph.running.inference_mode import to_inference_mode
from modelkiln.conversion.sources.tensorflow.graph.running.restoring import add_restorers
from modelkiln.conversion.sources.tensorflow.graph.running.saved_state import SavedState
from modelkiln.conversion.sources.tensorflow.graph.running.session import Session
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, make_constant, node_name, shape_of
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import PLACEHOLDERS, TABLES, VARIABLES
from modelkiln.conversion.sources.tensorflow.graph.structure.training_nodes import InferenceSettings
from modelkiln.conversion.sources.tensorflow.graph.structure.variable_access import delay_updates, make_assignment


class RestoredGraph:
    """A TensorFlow session for the part of a graph between `inputs` and `outputs`."""

    def __init__(
        self,
        graph: Graph,
        inputs: Collection[str],
        outputs: Collection[str],
        settings: InferenceSettings,
        files: GraphFiles,
        seconds: float,
        saver: Node | None = None,
    ) -> None:
        """Restore the graph, with the call `saver` if there is one.

        Raises `RunError` if TensorFlow refuses it, and `ModelkilnError` for a missing part.
        """
        graph = graph.copy()
        to_inference_mode(graph, settings)
        updates = settings.updates.nodes
        if not graph.nodes.keys() >= set(updates):
            raise RunError("it updates its state inside a branch")
        delay_updates(graph, settings.updates.afterwards, outputs)
        # Whichever tensors are fetched, a call runs all that writes its state.
        self._call = [*map(node_name, outputs), *updates] if settings.state else []
        running = graph.pruned([*outputs, *inputs, *updates])
        values = {name: value for name, value in settings.values.items() if name in running.nodes}
        self._values = _fed_values(running, inputs, values)
        initialisers = {name: node for name, node in settings.initialisers.items() if name in running.nodes}
        filled = {*values, *initialisers}
        variables = [node.name for node in running if node.op in VARIABLES and node.name not in filled]
        files.weights.require(variables)
        restorers = [] if saver else add_restorers(graph, variables, files.weights)
        reading = graph.within(saver) if saver else [graph.producer(node.input[1]) for node in restorers]
        fillers = [filler_of(graph, node.name, files) for node in running if node.op in TABLES]
        setup = [node.name for node in (*restorers, *fillers, *_add_flag_assignments(graph, values))]
        setup += initialisers.values()
        first = [saver.name] if saver else []
        self._saved_state = SavedState(graph, settings.state)
        graph = graph.pruned([*outputs, *inputs, *updates, *first, *setup, *self._saved_state.nodes])
        refuse_unsafe(graph, vetted=[*fillers, *reading])
        use_stand_ins(graph)
        self._session = Session(graph, seconds)
        self._session.execute(first)
        self._session.execute(setup)
        self._saved_state.remember(self._session)

    def reset(self) -> None:
        self._saved_state.put_back(self._session)

    def run(self, tensors: Sequence[str], feed: Mapping[str, Array]) -> list[Array]:
        return self._session.run(tensors, {**self._values, **feed}, self._call)


def _fed_values(running: Graph, inputs: Collection[str], values: Mapping[str, Array]) -> dict[str, Array]:
    """What each run is fed besides the inputs, by tensor."""
    fed = {name: value for name, value in values.items() if running.nodes[name].op not in ("Const", *VARIABLES)}
    for node in running:
        if node.op in PLACEHOLDERS and node.name not in inputs and node.name not in fed:
            if shape_of(node.attr["shape"].shape):
                raise RunError(f"it also needs {node.name}")
            # A setting of a branch that never runs, such as a drop rate. TensorFlow wants it fed all the same.
            fed[node.name] = np.zeros((), tf.as_dtype(node.attr["dtype"].type).as_numpy_dtype)
    return {f"{name}:0": value for name, value in fed.items()}


def _add_flag_assignments(graph: Graph, values: Mapping[str, Array]) -> list[Node]:
    """Add and return an assignment for each flag that is kept in a variable, since that cannot be fed."""
    assignments = []
    for name in (name for name in values if graph.nodes[name].op in VARIABLES):
        graph.put(value := make_constant(f"{name}/for_inference", values[name]))
        assignments.append(make_assignment(f"{value.name}/assign", graph.nodes[name], value.name))
        graph.put(assignments[-1])
    return assignments
