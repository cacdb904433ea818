"""Give each use of a lookup table a handle of its own, so that no loop or branch has to take one in."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.edits.retyping import Retyping
from modelkiln.conversion.sources.tensorflow.graph.reading.graph_def import mend_references
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    edited,
    make_constant,
    make_node,
    node_name,
)

_FINDS = {"LookupTableFind", "LookupTableFindV2"}
_SIZES = {"LookupTableSize", "LookupTableSizeV2"}


@dataclass(frozen=True)
class _Token:
    """The number that goes where a table's handle went."""

    table: str
    dtype = tf.int32
    shape = ()


def localise_tables(graph: Graph, names: Collection[str]) -> dict[str, tuple[int, int]]:
    """Put a handle beside each use, with the table's name as its `shared_name`.

    Returns the types of the keys and values of each table that something is looked up in.
    """
    types = {}

    def localise(scope: Scope, node: Node, token: _Token) -> list[int]:
        if node.op in _FINDS:
            types[token.table] = node.attr["Tin"].type, node.attr["Tout"].type
        elif node.op not in _SIZES:
            return []
        key, value = types.get(token.table, (tf.int64.as_datatype_enum,) * 2)
        # Only with this kind of handle does TensorFlow infer that a lookup has the shape of its keys.
        handle = make_node(f"{node.name}/table", "MutableHashTableV2", key_dtype=key, value_dtype=value)
        handle.attr["shared_name"].s = token.table.encode()
        if not scope.in_function:  # This keeps it in the same TensorFlow 1 branch or loop as its use.
            handle.input.append(f"^{node_name(node.input[node.op in _FINDS])}")
        scope.nodes[handle.name] = handle
        scope.nodes[node.name] = edited(node, [handle.name, *node.input[1:]], f"{node.op.removesuffix('V2')}V2")
        return []

    if names:
        for name in names:
            graph.put(make_constant(name, np.zeros((), np.int32)))
        mend_references(graph)
        Retyping(graph, localise).follow(graph.scope(), {(name, 0): _Token(name) for name in names})
    return types
