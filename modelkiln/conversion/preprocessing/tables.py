"""Make samples from the rows of CSV files with a header."""

import csv
import io
import math
from itertools import islice

import numpy as np

from modelkiln.contract.errors import ModelkilnError, gist, listed, nearest
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.tensors import Array, Tensors
from modelkiln.conversion.preprocessing.files import needs_preprocess, share, text_of, unreadable
from modelkiln.conversion.preprocessing.preparation import Preparation
from modelkiln.conversion.preprocessing.text import takes_tokens, tokenised
from modelkiln.conversion.recognise.found import File

_MOST_CELLS = 2**22
_SWITCHES = {"true": "1", "false": "0"}

_Columns = dict[str, list[str]]


def from_tables(files: list[File], preparation: Preparation) -> Tensors:
    columns, asked, specs = _joined(files), preparation.asked.columns, list(preparation.inputs.values())
    for name in (name for name in asked if name not in columns):
        message = f"The samples have no column {name!r}; the nearest is {nearest(name, columns)[0]!r}."
        raise ModelkilnError("invalid_options", message, "Correct `preprocess.columns`.")
    chosen = asked or list(columns)
    if takes_tokens(preparation):
        if len(chosen) > (2 if asked else 1):
            raise _which_columns("The model takes one text or a pair", columns)
        return tokenised([list(row) for row in zip(*map(columns.__getitem__, chosen), strict=True)], "row", preparation)
    count = len(columns[chosen[0]])
    by_name = {
        spec.name: name
        for own, spec in preparation.inputs.items()
        for name in (own, spec.name, own.removesuffix(":0"))
        if name in columns and _width_of(spec) in (1, None)
    }
    if len(specs) == 1 and (asked or not by_name):
        if _width_of(specs[0]) not in (len(chosen), None):
            raise _which_columns(f"{specs[0].name} takes {_width_of(specs[0])} values for each example", columns)
        summary = (
            f"The samples for {specs[0].name} are {share(count, count, 'row')} of {listed(chosen)}, in that order."
        )
        preparation.say(summary, "The model has one input, which takes that many values.")
        return {specs[0].name: _examples(specs[0], {name: columns[name] for name in chosen})}
    if by_name:
        summary = f"The samples for {listed(by_name)} are {share(count, count, 'row')} of the columns of those names."
        preparation.say(summary, "The header names them.")
        if set(asked) != set(by_name.values()):
            preparation.leave_unused(["columns"], "each of several inputs takes the column of its own name")
    return {spec.name: _examples(spec, {name: columns[name]}) for spec in specs if (name := by_name.get(spec.name, ""))}


def _joined(files: list[File]) -> _Columns:
    columns = _columns_of(files[0], _MOST_CELLS)
    for file in files[1:]:
        more = _columns_of(file, _MOST_CELLS - sum(map(len, columns.values())))
        if more.keys() != columns.keys():
            raise unreadable(file, f"its columns are not those of {files[0].name}")
        columns = {name: cells + more[name] for name, cells in columns.items()}
    return columns


def _columns_of(file: File, most_cells: int) -> _Columns:
    """The cells under each name. A column without one is left out: pandas writes its index so."""
    dialect = "excel-tab" if file.name.lower().endswith(".tsv") else "excel"
    reader = filter(None, csv.reader(io.StringIO(text_of(file)), dialect, skipinitialspace=True))
    try:
        header = [name.strip() for name in next(reader, [])]
        rows = list(islice(reader, most_cells // max(len(header), 1) + 1))
    except csv.Error as error:
        raise unreadable(file, gist(error)) from error
    names = list(filter(None, header))
    if len(rows) * len(header) > most_cells:
        message = f"The tables of samples have more than {_MOST_CELLS:,} cells."
        raise ModelkilnError("limit_exceeded", message, "Send only a few hundred rows.")
    if len(names) == 1 and any(mark in names[0] for mark in ";\t"):
        raise unreadable(file, "its columns are not separated by commas")
    if (
        not (rows and names)
        or len(set(names)) < len(names)
        or all("." in name and _is_a_number(name) for name in names)
    ):
        raise unreadable(file, "it needs a header with a different name for each column, and rows below that")
    for number, row in enumerate(rows, 1):
        if len(row) != len(header):
            raise unreadable(file, f"row {number} has {len(row)} cells, and the header has {len(header)}")
    return {name: [row[at] for row in rows] for at, name in enumerate(header) if name}


def _width_of(spec: TensorSpec) -> int | None:
    """How many values an example has, unless that is free."""
    sizes = (spec.shape or [])[1:]
    return (
        math.prod(size for size in sizes if isinstance(size, int))
        if all(isinstance(size, int) for size in sizes)
        else None
    )


def _examples(spec: TensorSpec, columns: _Columns) -> Array:
    rows = np.stack([_values(name, cells, spec) for name, cells in columns.items()], axis=1)
    sizes = [size if isinstance(size, int) else -1 for size in (spec.shape or [])[1:]]
    if sizes.count(-1) > 1 or rows.shape[1] % abs(math.prod(sizes)):
        message = f"Rows of {rows.shape[1]} values cannot be shaped for {spec.name}, which takes {spec.shape}."
        raise ModelkilnError("invalid_options", message, "Send arrays for it in an .npz file.")
    return rows.reshape(len(rows), *sizes)


def _values(name: str, cells: list[str], spec: TensorSpec) -> Array:
    if spec.dtype == "string":
        return np.array(cells, object)
    cells = [_SWITCHES.get(cell.strip().lower(), cell) for cell in cells]
    for number, cell in enumerate(cells, 1):
        if not _is_a_number(cell):
            message = f"Row {number} of the samples has {cell[:80]!r} under {name!r}, and {spec.name} takes numbers."
            hint = "Fill in or remove such rows, or name the right columns in `preprocess.columns`."
            raise ModelkilnError("invalid_options", message, hint)
    reals = np.array(cells, np.float64)
    # Ids past 2**53 would lose their last digits as reals.
    are_ids = (
        "int" in spec.dtype
        and np.abs(reals).max() < 2**63
        and all(cell.strip().lstrip("-").isdecimal() for cell in cells)
    )
    return np.array(list(map(int, cells)), np.int64) if are_ids else reals


def _is_a_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _which_columns(takes: str, columns: _Columns) -> ModelkilnError:
    message = f"{takes}, and the samples have the {len(columns)} columns {listed(columns)}."
    return needs_preprocess(message, 'Name the columns to use, in order: {"preprocess": {"columns": […]}}.', "columns")
