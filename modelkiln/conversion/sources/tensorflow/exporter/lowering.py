"""Say some parts of a graph with other TensorFlow operators, which export better or at all."""

from collections.abc import Collection
from dataclasses import replace

from modelkiln.conversion.sources.tensorflow.exporter.repairs.counting import fix_bin_counts
from modelkiln.conversion.sources.tensorflow.exporter.repairs.hashes import spell_out_hashes
from modelkiln.conversion.sources.tensorflow.exporter.repairs.ranks import flatten_whole_reductions
from modelkiln.conversion.sources.tensorflow.exporter.repairs.repeated_ids import look_up_repeated_ids
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.edits.table_handles import localise_tables
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph


def with_hashes_spelled_out(frozen: Frozen) -> Frozen:
    """A copy in which the only hashes left are those that cannot be converted."""
    graph = frozen.graph.copy()
    spell_out_hashes(graph)
    return replace(frozen, graph=graph)


def lower(graph: Graph, tables: Collection[str]) -> None:
    """Rewrite the exporter's copy. Every tensor of numbers keeps its name."""
    localise_tables(graph, tables)
    fix_bin_counts(graph)
    look_up_repeated_ids(graph)
    flatten_whole_reductions(graph)
