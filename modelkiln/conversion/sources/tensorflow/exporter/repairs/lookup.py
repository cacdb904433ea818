"""Lookup tables. tf2onnx converts only those from strings to int64, and TensorRT has no operator for any."""

import numpy as np
import onnx

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Operand, Site, repairs
from modelkiln.conversion.sources.tensorflow.graph.reading.tables import Table

# Integer keys are indexed directly if they span no more than this, or than a few times their number.
_SMALL_SPAN, _SPAN_PER_KEY = 256, 4


@repairs("HashTable", "HashTableV2", "MutableHashTableV2")
def table_handle(site: Site) -> None:
    """Nothing reads the handle once the lookups are converted, so it is pruned."""


@repairs("LookupTableFind", "LookupTableFindV2")
def find(site: Site) -> None:
    """Convert a lookup to a Gather from the table's values, which are followed by the default."""
    table, (_, keys, default) = _table(site), site.inputs
    if not len(table.keys):
        site.becomes(site.op("Expand", default, site.op("Shape", keys)))
        return
    if table.keys.dtype == object:
        slots, positions = np.arange(len(table.keys)), position_among(site, keys, table.keys)
    else:
        slots, positions = _integer_positions(site, site.cast(keys, np.int64), table.keys.astype(np.int64))
    known = site.constant(default)
    if known is not None and known.size == 1:
        site.becomes(site.op("Gather", np.append(table.values, known)[np.append(slots, -1)], positions))
    else:
        values = site.op("Concat", table.values, site.op("Reshape", default, np.array([1])), axis=0)
        site.becomes(site.op("Gather", site.op("Gather", values, np.append(slots, len(table.keys))), positions))


@repairs("LookupTableSize", "LookupTableSizeV2")
def size(site: Site) -> None:
    site.becomes(np.array(len(_table(site).keys), np.int64))


def position_among(site: Site, strings: str, keys: Array) -> str:
    """The position of each string among the keys, or their number where it is none of them."""
    content = {"keys_strings": keys.tolist(), "values_int64s": list(range(len(keys))), "default_int64": len(keys)}
    positions = site.op("LabelEncoder", strings, **content)
    site.graph.set_dtype(positions, onnx.TensorProto.INT64)
    site.graph.set_shape(positions, site.shape(strings))
    return positions


def _integer_positions(site: Site, wanted: str, keys: Array) -> tuple[Array, str]:
    """The entry of the table in each slot, and the slot of each wanted key. One past the last stands for none."""
    op, lowest, highest = site.op, keys[0], keys[-1]
    span = int(highest) - int(lowest) + 1
    if span <= max(_SMALL_SPAN, _SPAN_PER_KEY * len(keys)):
        slots = np.full(span, len(keys))
        slots[keys - lowest] = np.arange(len(keys))
        is_outside = op("Or", op("Less", wanted, lowest), op("Greater", wanted, highest))
        return slots, op("Where", is_outside, np.int64(span), op("Sub", wanted, lowest))
    # A binary search for the first key that is not smaller, with its steps written out.
    steps = (len(keys) - 1).bit_length()
    padded = site.op("Identity", np.pad(keys, (0, 2**steps - len(keys)), mode="edge"))
    position: Operand = np.int64(0)
    for step in 2 ** np.arange(steps)[::-1]:
        is_further = op("Less", op("Gather", padded, op("Add", position, step - 1)), wanted)
        position = op("Where", is_further, op("Add", position, step), position)
    is_found = op("Equal", op("Gather", padded, position), wanted)
    return np.arange(len(keys)), op("Where", is_found, position, np.int64(len(keys)))


def _table(site: Site) -> Table:
    name = site.producer(site.inputs[0]).get_attr_value("shared_name", b"").decode()
    if name not in site.tables:
        raise ValueError("only a table with fixed content can be converted")
    return site.tables[name]
