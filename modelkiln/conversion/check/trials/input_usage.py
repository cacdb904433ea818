"""What each input is to the model, read from how the ONNX graph uses it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.check.trials.graph_constants import compared_with
from modelkiln.conversion.check.trials.normalisation import Normalisation, normalisation_of
from modelkiln.conversion.core.data_flow import DataFlow
from modelkiln.conversion.core.operators import constant, input_at
from modelkiln.conversion.core.original import InputFacts, Lengths, Lookups

_MOVES = {
    *("Cast", "Concat", "Expand", "Flatten", "Gather", "GatherND", "Identity", "Pad", "Reshape", "Resize"),
    *("ReverseSequence", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_INDEX_ARITHMETIC = {"Add", "Clip", "Div", "Max", "Min", "Mod", "Mul", "Sub", "Where"}
_LOOKUPS = {"Gather", "GatherElements", "GatherND"}
_LENGTH_INPUT = {"ReverseSequence": 1, "LSTM": 4, "GRU": 4, "RNN": 4, "Range": 1, "Loop": 0}
_LENGTH_TESTS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "ReduceMax"}
_SIZE_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Loop": (0,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Tile": (1,),
}
_MOST_SOUND_CHANNELS = 8
_LARGE_OFFSET = 1000
_PIXEL_SIZED = 50  # A constant this large, taken from an input or divided into it, means pixels up to 255.

_Use = tuple[ir.Node, int]


@dataclass(frozen=True)
class Usage:
    """What a graph does with one input, which says what values are valid for it."""

    table_rows: int | None = None  # It holds ids into a table this long.
    keys: tuple[int | str, ...] = ()  # It is looked up among these.
    boundaries: tuple[float, ...] = ()  # It is sorted into the buckets between these.
    is_length: bool = False
    lengths: Lengths | None = None  # Set where the upload shows which axis those lengths count along.
    is_pixels: bool = False
    is_sound: bool = False  # It is cut into frames, and a short one may have none.
    divides: float | None = None  # It is divided into this constant, so it is likely of that size.
    is_index: bool = False  # Its values index a table as they are, with no arithmetic between.
    compared: tuple[float, ...] = ()  # Its values are compared with these, as they are.
    normalisation: Normalisation | None = None
    offsets_into: str | None = None  # It holds the starts of segments of this other input.
    is_unchecked_id: bool = False  # It must stay within its table, since the original would not refuse it.
    decides_sizes: bool = False  # A large value may ask for any amount of memory.
    decides_loops: bool = False  # An odd value may keep a loop going for ever.


def usages(model: ir.Model, facts: InputFacts) -> dict[str, Usage]:
    flow, found = DataFlow(model), {}
    sizes = {input_at(node, at) for node in model.graph.all_nodes() for at in _SIZE_INPUTS.get(node.op_type, ())}
    conditions = flow.loop_conditions()
    for value in model.graph.inputs:
        reached, usage = flow.downstream([value]), _usage(value)
        lookups = facts.lookups.get(str(value.name), Lookups())
        found[str(value.name)] = replace(
            usage,
            keys=tuple(dict.fromkeys([*lookups.keys, *usage.keys])),
            boundaries=lookups.boundaries,
            is_unchecked_id=bool(usage.table_rows) and not facts.checks_ids,
            is_length=usage.is_length or value.name in facts.lengths,
            lengths=facts.lengths.get(str(value.name)),
            offsets_into=facts.offsets.get(str(value.name)),
            is_sound=_is_sound(value, reached),
            decides_sizes=not reached.isdisjoint(sizes),
            decides_loops=not reached.isdisjoint(conditions),
        )
    return found


def _usage(value: ir.Value) -> Usage:
    direct = list(_uses(value, _MOVES))
    in_any_order = _uses(value, _MOVES | {"TopK"})  # Sequences are sorted by their lengths to be packed.
    shifted = _uses(value, _MOVES | {"Add", "Sub"})
    rows = _table_rows(direct)
    if rows:
        limit: int | None = min(rows)
    else:
        # Ids that are split over the parts of a table, or shifted first.
        limit = sum(_table_rows(list(_uses(value, _MOVES | _INDEX_ARITHMETIC)))) or None
    is_integer = value.dtype is not None and value.dtype.is_integer()
    if not is_integer and not any(_casts_to_integer(node) for node, _ in direct):
        limit = None
    return Usage(
        table_rows=limit,
        keys=tuple(key for node, _ in direct for key in _keys(node)),
        is_length=is_integer
        and any(_LENGTH_INPUT.get(node.op_type) == at or node.op_type in _LENGTH_TESTS for node, at in in_any_order),
        is_pixels=any(_scales_pixels(node, at) for node, at in (shifted if is_integer else direct)),
        divides=next(filter(None, (_dividend(node) for node, at in direct if (node.op_type, at) == ("Div", 1))), None),
        is_index=bool(rows and limit),
        compared=tuple(dict.fromkeys(each for node, _ in direct for each in compared_with(node))),
        normalisation=_normalisation(value),
    )


def _is_sound(value: ir.Value, reached: set[ir.Value]) -> bool:
    """Whether real numbers with few channels are gathered at sums of two ranges, as frames are."""
    channels = math.prod(size for size in list(value.shape or ())[1:] if isinstance(size, int))
    if not (value.dtype and value.dtype.is_floating_point()) or channels > _MOST_SOUND_CHANNELS:
        return False
    gathers = (node for each in reached for node, at in each.uses() if (node.op_type, at) == ("Gather", 0))
    makers = (places.producer() for node in gathers if (places := node.inputs[1]) is not None)
    return any(maker is not None and maker.op_type == "Add" for maker in makers)


def _normalisation(value: ir.Value) -> Normalisation | None:
    """Of integers, only a large offset counts, such as a timestamp's. A mask is scaled too, but has no other range."""
    found = normalisation_of(value)
    if found and value.dtype and value.dtype.is_integer():
        return found if value.dtype.itemsize >= 4 and np.abs(found.mean).max() > _LARGE_OFFSET else None
    return found


def _uses(value: ir.Value, through: set[str]) -> Iterator[_Use]:
    pending, seen = [value], {value}
    while pending:
        for node, position in pending.pop().uses():
            yield node, position
            if node.op_type in through and (position == 0 or node.op_type not in _MOVES - {"Concat"}):
                fresh = [output for output in node.outputs if output not in seen]
                seen.update(fresh)
                pending += fresh


def _table_rows(uses: list[_Use]) -> list[int]:
    rows = []
    for node, position in dict.fromkeys(uses):
        table = node.inputs[0]
        if node.op_type in _LOOKUPS and position == 1 and table is not None and table.shape:
            size = table.shape[node.attributes.get_int("axis", 0)]
            rows += [size] if isinstance(size, int) else []
        elif node.op_type == "OneHot" and position == 0 and (depth := constant(node.inputs[1])) is not None:
            rows.append(int(depth.item()))
        elif node.op_type == "Equal" and (others := constant(node.inputs[1 - position])) is not None:
            is_one_hot = others.size > 1 and np.array_equal(others.ravel(), np.arange(others.size))
            rows += [others.size] if is_one_hot else []
    return rows


def _casts_to_integer(node: ir.Node) -> bool:
    return node.op_type == "Cast" and ir.DataType(node.attributes.get_int("to", 0)).is_integer()


def _keys(node: ir.Node) -> list[int | str]:
    if node.op_type != "LabelEncoder":
        return []
    return [*node.attributes.get_strings("keys_strings", []), *node.attributes.get_ints("keys_int64s", [])]


def _dividend(division: ir.Node) -> float | None:
    dividend = constant(division.inputs[0])
    return float(dividend.item()) if dividend is not None and dividend.size == 1 else None


def _scales_pixels(node: ir.Node, position: int) -> bool:
    other = constant(node.inputs[1 - position]) if node.op_type in ("Add", "Sub", "Mul", "Div") else None
    if other is None or other.size == 0:
        return False
    size = float(np.abs(other).max())
    return 0 < size < 1 / _PIXEL_SIZED if node.op_type == "Mul" else size > _PIXEL_SIZED
