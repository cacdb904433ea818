"""Run a Keras model as the original."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import tensorflow as tf

from modelkiln.contract.errors import gist
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.original import Original, Untouched
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Array, Tensors
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.reading.tables import FILL_TABLES
from modelkiln.conversion.sources.tensorflow.graph.running.session import Session, as_array
from modelkiln.conversion.sources.tensorflow.graph.running.transform_lengths import has_computed_lengths
from modelkiln.conversion.sources.tensorflow.keras.tracing import ModelCall
from modelkiln.conversion.sources.tensorflow.keras.variables import SavedValues
from modelkiln.conversion.sources.tensorflow.original import TensorFlowOriginal


class KerasRunner:
    """A Keras model, called eagerly. Intermediate tensors exist only in the traced graph, so they come from that."""

    def __init__(self, call: ModelCall | None, frozen: Frozen, state: SavedValues, seconds: float) -> None:
        self._call, self._frozen, self._state, self._seconds = call, frozen, state, seconds

    def reset(self) -> None:
        self._state.put_back()

    @cached_property
    def _session(self) -> Session:
        session = Session(self._frozen.standalone(), self._seconds)
        session.execute([FILL_TABLES] if self._frozen.tables else [])
        return session

    @cached_property
    def _has_computed_lengths(self) -> bool:
        return has_computed_lengths(self._frozen.graph)

    def run(self, tensors: Sequence[str], feed: Mapping[str, Array]) -> list[Array]:
        inputs, outputs = [f"{node}:0" for node in self._frozen.inputs.values()], list(self._frozen.outputs.values())
        is_fed_inside = feed.keys() != set(inputs)
        needs_graph = is_fed_inside or not set(tensors) <= set(outputs)
        if self._call is None or (needs_graph and not self._frozen.state):
            return self._session.run(tensors, feed)
        results = {}
        if needs_graph or self._has_computed_lengths:  # The session refuses what would abort an eager call.
            pieces = zip(self._frozen.state, self._state.variables, strict=True)
            state = {f"{piece.input}:0": variable.numpy() for piece, variable in pieces}
            results = dict(zip(tensors, self._session.run(tensors, {**feed, **state}), strict=True))
        # Only the model's own call advances its state.
        own = dict(zip(outputs, _run_eagerly(self._call, [feed[name] for name in inputs]), strict=True))
        results = own | results if is_fed_inside else results | own
        return [results[tensor] for tensor in tensors]


class KerasOriginal(TensorFlowOriginal):
    """A TensorFlow original that can also load its Keras upload afresh."""

    def __init__(self, original: Original, untouched_runner: Callable[[], "EagerRunner | None"]) -> None:
        vars(self).update(vars(original))
        self._untouched_runner = untouched_runner

    def untouched(self) -> Untouched | None:
        runner = self._untouched_runner()
        return Untouched(runner) if runner else None


@dataclass(frozen=True)
class EagerRunner:
    """A Keras model, run by the names of the result's inputs and outputs."""

    call: ModelCall
    signature: Signature
    state: SavedValues

    def reset(self) -> None:
        self.state.put_back()

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        results = _run_eagerly(self.call, [feed[name] for name in self.signature.input_names])
        return {name: results[self.signature.output_names.index(name)] for name in names}


def _run_eagerly(call: ModelCall, arrays: list[Array]) -> list[Array]:
    try:
        return [as_array(result.numpy()) for result in call([tf.constant(array) for array in arrays])]
    except (tf.errors.OpError, ValueError) as error:
        raise RunError(gist(error)) from error
