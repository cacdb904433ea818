"""An inference graph with its weights inside, which is what gets exported."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import tensorflow as tf

from modelkiln.conversion.core.state import State
from modelkiln.conversion.sources.tensorflow.graph.edits.freezing import LARGEST_MESSAGE
from modelkiln.conversion.sources.tensorflow.graph.reading.tables import Table, embed_tables
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph


@dataclass(frozen=True)
class Frozen:
    """A frozen graph, with the names of its inputs and outputs and the content of its tables."""

    graph: Graph
    inputs: dict[str, str]  # Placeholders, by the name that the result gives them.
    outputs: dict[str, str]  # Tensors, likewise.
    tables: dict[str, Table] = field(default_factory=dict)  # By node.
    state: Sequence[State] = ()  # Each has a placeholder and a result, whose nodes have the names of its two ends.
    rewritten: frozenset[str] = frozenset()  # The nodes whose results the original does not have.

    def with_state_as_ends(self) -> "Frozen":
        """The same graph as one without state, which has further inputs and outputs."""
        inputs = self.inputs | {piece.input: piece.input for piece in self.state}
        outputs = self.outputs | {piece.output: f"{piece.output}:0" for piece in self.state}
        return replace(self, inputs=inputs, outputs=outputs, state=())

    @cached_property
    def fits_one_message(self) -> bool:
        """Whether the weights fit in the 2 GB that a protocol buffer holds."""
        tensors = (node.attr["value"].tensor for node in self.graph if node.op == "Const")
        sizes = (
            math.prod(size.size for size in tensor.tensor_shape.dim) * _item_bytes(tensor.dtype) for tensor in tensors
        )
        return sum(sizes) < LARGEST_MESSAGE

    def standalone(self) -> Graph:
        """The graph with its tables' content, so that it runs by itself."""
        graph = self.graph.copy()
        embed_tables(graph, self.tables)
        return graph


def _item_bytes(dtype: int) -> int:
    return 1 if dtype in (tf.string, tf.resource, tf.variant) else int(tf.as_dtype(dtype).size)
