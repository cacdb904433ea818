"""Run a Keras model as the original."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import tensorflow as tf

from modelkiln.contract.errors import gist
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.reading.tables import FILL_TABLES
from modelkiln.conversion.sources.tensorflow.graph.running.session import Session, as_array
from modelkiln.conversion.sources.tensorflow.keras.tracing import ModelCall


class KerasRunner:
    """A Keras model, called eagerly. Intermediate tensors exist only in the traced graph, so they come from that."""

    def __init__(self, call: ModelCall | None, frozen: Frozen, seconds: float) -> None:
        self._call, self._frozen, self._seconds = call, frozen, seconds

    @cached_property
    def _session(self) -> Session:
        session = Session(self._frozen.standalone(), self._seconds)
        session.execute([FILL_TABLES] if self._frozen.tables else [])
        return session

    def run(self, tensors: Sequence[str], feed: Mapping[str, Array]) -> list[Array]:
        inputs, outputs = [f"{node}:0" for node in self._frozen.inputs.values()], list(self._frozen.outputs.values())
        if self._call is None or feed.keys() != set(inputs) or not set(tensors) <= set(outputs):
            return self._session.run(tensors, feed)
        try:
            results = self._call([tf.constant(feed[name]) for name in inputs])
        except (tf.errors.OpError, ValueError) as error:
            raise RunError(gist(error)) from error
        return [as_array(results[outputs.index(tensor)].numpy()) for tensor in tensors]
