"""Lookup tables: how a graph fills them, and their content as constants."""

import filecmp
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PureWindowsPath

import numpy as np

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.recognise.found import File, FoundModel
from modelkiln.conversion.sources.tensorflow.graph.reading.files import GraphFiles
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    data_inputs,
    edited,
    make_constant,
    make_node,
    node_name,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import PLAIN_ASSIGNMENTS

FILL_TABLES = "init_all_tables"  # TensorFlow's usual name for it.
FROM_FILE = {"InitializeTableFromTextFile", "InitializeTableFromTextFileV2"}
_FILLERS = {"InitializeTable", "InitializeTableV2", "LookupTableImport", "LookupTableImportV2", *FROM_FILE}


@dataclass(frozen=True)
class Table:
    """The content of a lookup table."""

    keys: Array
    values: Array

    @classmethod
    def in_key_order(cls, keys: Array, values: Array) -> "Table":
        """The table with its keys sorted. TensorFlow hands them over in hash order, which differs on each run."""
        order = np.argsort(keys)
        return cls(keys[order], values[order])


def filler_of(graph: Graph, table: str, files: GraphFiles) -> Node:
    """The node that fills a table. If it reads a vocabulary file, it is pointed at the uploaded one."""
    fillers = (node for node in graph if node.op in _FILLERS and node_name(graph.origin(node.input[0])) == table)
    filler = next(fillers, None)
    if filler is None:
        message = f"The graph looks values up in the table {table}, but has lost the nodes that fill it."
        hint = f"Upload the SavedModel or checkpoint, or freeze the graph with {FILL_TABLES} among its outputs."
        raise ModelkilnError("missing_files", message, hint)
    inputs = [table, *data_inputs(filler)[1:]]
    if filler.op in FROM_FILE:
        wanted = _vocabulary_name(graph, inputs[1], files.assets)
        file = _vocabulary_file(wanted, files.found)
        if file is None:
            message = f"The table {table} is filled from the file {wanted}, which is not in the upload."
            raise ModelkilnError("missing_files", message, "Upload it too; in a SavedModel it is under assets/.")
        if file not in files.found.also_read:
            files.found.also_read.append(file)
        inputs[1] = f"{filler.name}/uploaded_file"
        graph.put(make_constant(inputs[1], np.array(bytes(file.path), object)))
    graph.put(edited(filler, inputs))
    return graph.nodes[filler.name]


def _vocabulary_file(wanted: str, found: FoundModel) -> File | None:
    """The file of that name that belongs to this model. Each version of a SavedModel has its own."""
    named, folder = [file for file in found.others if PureWindowsPath(file.name).name == wanted], found.main.folder
    near = [file for file in named if file.folder == folder / "assets"] or [f for f in named if f.folder == folder]
    if not named:
        return None
    first, *rest = near or named
    if not all(filecmp.cmp(first.path, file.path, shallow=False) for file in rest):
        message = f"Several different files could be the vocabulary {wanted}: {listed(file.name for file in named)}."
        raise ModelkilnError("missing_files", message, f"Put the right one beside {found.main.name}.")
    return first


def _vocabulary_name(graph: Graph, tensor: str, assets: Mapping[str, str]) -> str:
    source = graph.origin(tensor, {"ReadVariableOp"})
    for node in graph:  # TensorFlow 2 keeps an asset's path in a variable.
        if node.op in PLAIN_ASSIGNMENTS and graph.origin(node.input[0]) == source:
            source = graph.origin(node.input[1])
    path = graph.constant(source)
    return PureWindowsPath(assets.get(source) or (path.item().decode() if path is not None else "?")).name


def embed_tables(graph: Graph, tables: Mapping[str, Table]) -> None:
    """Give each table node its content, to be loaded by running `FILL_TABLES`."""
    for name, table in tables.items():
        keys, values = make_constant(f"{name}/all_keys", table.keys), make_constant(f"{name}/all_values", table.values)
        key_type, value_type = keys.attr["dtype"].type, values.attr["dtype"].type
        handle = make_node(name, "HashTableV2", key_dtype=key_type, value_dtype=value_type)
        handle.attr["shared_name"].s = name.encode()
        fill = make_node(
            f"{name}/fill", "LookupTableImportV2", [name, keys.name, values.name], Tin=key_type, Tout=value_type
        )
        for node in (keys, values, handle, fill):
            graph.put(node)
    if tables:
        graph.put(make_node(FILL_TABLES, "NoOp", [f"^{name}/fill" for name in tables]))
