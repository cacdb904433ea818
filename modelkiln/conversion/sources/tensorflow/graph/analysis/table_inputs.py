"""The vocabularies that a graph looks its inputs up in, and the boundaries that it sorts them by."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from modelkiln.conversion.core.original import Lookups
from modelkiln.conversion.sources.tensorflow.graph.reading.tables import Table
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import GATES, MOVES, PASS_THROUGH

_CASE_CHANGES = {"StringLower", "StringUpper"}
# The positions of the operands whose values an operator hands on. Any that are not listed hand on the first.
_HANDED_ON = {
    **dict.fromkeys(("ConcatV2", "IdentityN", "Merge", "Pack"), slice(None)),
    **dict.fromkeys(("Concat", "Select", "SelectV2", "Split"), slice(1, None)),
    **dict.fromkeys(("TensorArrayReadV3", "TensorArrayScatterV3"), slice(2, 3)),
    "SparseToDense": slice(2, None),
}
_CARRIERS = {
    *(*MOVES, *PASS_THROUGH, *GATES, *_CASE_CHANGES, *_HANDED_ON),
    *("Cast", "Gather", "GatherNd", "GatherV2", "PadV2", "Slice", "SplitV", "TensorListFromTensor", "Tile"),
}


def lookups_of(graph: Graph, inputs: Mapping[str, str], tables: Mapping[str, Table]) -> dict[str, Lookups]:
    """What each input is looked up among, by its public name. Inputs that meet no table or boundary are left out."""
    consumers = graph.consumers()

    def carriers(name: str) -> Iterator[str]:
        for user in consumers[name]:
            if user.op in _CARRIERS and name in map(node_name, data_inputs(user)[_HANDED_ON.get(user.op, slice(1))]):
                yield user.name

    found = {}
    for name, placeholder in inputs.items():
        users = [user for each in sorted(reach([placeholder], carriers)) for user in consumers[each]]
        dtype = tf.as_dtype(graph.dtype(placeholder))
        keys = [key for user in users for key in _keys(graph, user, tables, dtype)]
        if any(user.op in _CASE_CHANGES for user in users):
            keys += [key.swapcase() for key in keys if isinstance(key, str)]
        boundaries = [each for user in users if user.op == "Bucketize" for each in user.attr["boundaries"].list.f]
        if keys or boundaries:
            found[name] = Lookups(tuple(dict.fromkeys(keys)), tuple(sorted(set(boundaries))))
    return found


def _keys(graph: Graph, user: Node, tables: Mapping[str, Table], dtype: tf.DType) -> list[Any]:
    """The keys of the tables that a node takes, as far as they suit an input of this type."""
    if dtype.is_floating and graph.reached([user]):  # A loop takes its real numbers too, without looking them up.
        return []
    names = (node_name(graph.origin(tensor, GATES)) for tensor in data_inputs(user))
    vocabularies = (tables[name].keys for name in names if name in tables)
    keys = [key for each in vocabularies if (each.dtype == np.object_) == (dtype == tf.string) for key in each.tolist()]
    return [key.decode(errors="replace") for key in keys] if dtype == tf.string else keys
