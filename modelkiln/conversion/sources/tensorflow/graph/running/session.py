"""Run a graph in TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import EncodeError

from modelkiln.contract.errors import gist
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory, RunTimeout
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.reading.files import GraphFiles
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import refuse_unsafe
from modelkiln.conversion.sources.tensorflow.graph.reading.tables import Table, filler_of
from modelkiln.conversion.sources.tensorflow.graph.running.channel_ranges import as_third_version
from modelkiln.conversion.sources.tensorflow.graph.running.channels_last import to_channels_last
from modelkiln.conversion.sources.tensorflow.graph.running.transform_lengths import guard_lengths
from modelkiln.conversion.sources.tensorflow.graph.running.transposed_sizes import guard_sizes
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph


def as_array(result: Any) -> Array:
    """A TensorFlow result as NumPy, with `str` where TensorFlow has bytes."""
    array = np.asarray(result, dtype=object if isinstance(result, bytes) else None)
    if array.dtype == object:
        return np.array([text.decode(errors="replace") for text in array.flat], object).reshape(array.shape)
    return array.astype(np.float32) if array.dtype == tf.bfloat16.as_numpy_dtype else array  # As it is exported.


class Session:
    """A TensorFlow session for one graph, with a time limit on each run and TensorFlow's optimiser off."""

    def __init__(self, graph: Graph, seconds: float) -> None:
        """Import the graph. Raises `RunError` if TensorFlow refuses it."""
        graph = graph.copy()
        to_channels_last(graph)
        as_third_version(graph)
        guard_sizes(graph)
        guard_lengths(graph)
        config = tf.compat.v1.ConfigProto()
        # Optimising takes longer than the few runs that follow, and would fuse the inner tensors away.
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self._seconds = seconds
        try:
            with tf.Graph().as_default() as imported:
                tf.graph_util.import_graph_def(graph.to_proto(), name="")
        except (ValueError, EncodeError, tf.errors.OpError) as error:
            raise RunError(gist(error)) from error
        self._session = tf.compat.v1.Session(graph=imported, config=config)

    def run(self, tensors: Sequence[str], feed: Mapping[str, Array], nodes: Sequence[str] = ()) -> list[Array]:
        """Fetch the tensors, in a run that also executes the `nodes`."""
        limit = tf.compat.v1.RunOptions(timeout_in_ms=int(self._seconds * 1000))
        try:
            results, _ = self._session.run((list(tensors), list(nodes)), dict(feed), options=limit)
            return [as_array(result) for result in results]
        except tf.errors.ResourceExhaustedError as error:
            raise RunOutOfMemory(gist(error)) from error
        except tf.errors.DeadlineExceededError as error:
            raise RunTimeout(f"it had not finished after {self._seconds:g} seconds") from error
        except (ValueError, tf.errors.OpError) as error:
            raise RunError(gist(error)) from error

    def execute(self, nodes: Sequence[str]) -> None:
        try:
            self._session.run(list(nodes))
        except tf.errors.OpError as error:
            raise RunError(gist(error)) from error

    def table(self, name: str) -> Table:
        with self._session.graph.as_default() as graph:
            node = graph.get_operation_by_name(name)
            export = tf.raw_ops.LookupTableExportV2 if node.type == "HashTableV2" else tf.raw_ops.LookupTableExport
            content = export(
                table_handle=node.outputs[0], Tkeys=node.get_attr("key_dtype"), Tvalues=node.get_attr("value_dtype")
            )
        return Table.in_key_order(*self._session.run(list(content)))


def read_tables(graph: Graph, names: Sequence[str], files: GraphFiles, seconds: float) -> dict[str, Table]:
    """The content of these lookup tables, in a session that does nothing but fill them."""
    if not names:
        return {}
    graph = graph.copy()
    fillers = [filler_of(graph, name, files) for name in names]
    graph = graph.pruned(node.name for node in fillers)
    refuse_unsafe(graph, vetted=fillers)
    session = Session(graph, seconds)
    session.execute([node.name for node in fillers])
    return {name: session.table(name) for name in names}
