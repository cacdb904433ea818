"""Lookup tables. tf2onnx converts only those from strings to int64."""

from typing import Any

import numpy as np

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs
from modelkiln.conversion.sources.tensorflow.graph.reading.tables import Table

# By NumPy's kind: LabelEncoder's word for the type, and the one type of that kind which it takes.
_ENCODINGS: dict[str, tuple[str, Any]] = {"O": ("string", object), "i": ("int64", np.int64), "f": ("float", np.float32)}


@repairs("HashTable", "HashTableV2")
def table_handle(site: Site) -> None:
    """Nothing reads the handle once the lookups are converted, so it is pruned."""


@repairs("LookupTableFind", "LookupTableFindV2")
def find(site: Site) -> None:
    table, default = _table(site), site.constant(site.inputs[2])
    if default is None or default.size != 1 or table.values.dtype.kind not in _ENCODINGS:
        raise ValueError("only a table of numbers or strings with one constant default can be converted")
    (key_word, key_type), (value_word, _) = _ENCODINGS[table.keys.dtype.kind], _ENCODINGS[table.values.dtype.kind]
    content = {
        f"keys_{key_word}s": _entries(table.keys),
        f"values_{value_word}s": _entries(table.values),
        f"default_{value_word}": _entries(default)[0],
    }
    found = site.op("LabelEncoder", site.cast(site.inputs[1], key_type), **content)
    site.becomes(
        found if value_word == "string" else site.op("Cast", found, to=site.graph.get_dtype(site.node.output[0]))
    )


@repairs("LookupTableSize", "LookupTableSizeV2")
def size(site: Site) -> None:
    site.becomes(np.array(len(_table(site).keys), np.int64))


def _table(site: Site) -> Table:
    handle = site.node.inputs[0]
    while handle.type == "Identity":
        handle = handle.inputs[0]
    if handle.name not in site.tables:
        raise ValueError("only a fixed table that is used outside loops and branches can be converted")
    return site.tables[handle.name]


def _entries(array: Array) -> list[Any]:
    return list(np.ravel(array).tolist())
