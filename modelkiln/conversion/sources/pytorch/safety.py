"""Examine a PyTorch archive before PyTorch opens it.

`torch.export.load` unpickles without restriction, loads compiled libraries, evaluates size expressions as Python,
and builds Python source from the names in the graph.
"""

import ast
import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import torch

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.recognise.pickles import HOW_TO_SAVE

_FILE_OPERATORS = re.compile(rb"\b(?:torch|ops\.aten)\.(?:save|from_file)\b|\bops\.\w+\.\w+_file\b")
_OPERATOR = re.compile(r"torch\.ops\.\w+\.\w+(\.\w+)?|torch\.(_)?sym_\w+|(_operator|math)\.[a-z_]+")
_DANGEROUS_OPERATOR = re.compile(
    r".*\.(save|\w+_file|call|attrgetter|methodcaller|__\w*(?<!and|xor)(?<!or)(?<!shift)__)(\..*)?"
)
_SIZE_FUNCTIONS = re.compile(r"[A-Z]\w*|floor|ceiling")
_SIZE_SYNTAX = (ast.Expression, ast.Call, ast.Name, ast.Load, ast.keyword, ast.Constant, ast.Tuple)
_SIZE_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop)
_NAME_KEYS = {"name", "as_name", "parameter_name", "buffer_name", "tensor_constant_name", "fqn", "forward_arg_names"}
_PLAIN_NAME = re.compile(r"[\w.@ -]*")
_PICKLED_ENDINGS = (".pt", "serialized_state_dict.json", "serialized_constants.json")


def _unsafe(file: File, what: str) -> ModelkilnError:
    hint = f"Export a model of plain tensors and standard operators: {HOW_TO_SAVE}"
    return ModelkilnError("unsafe_model", f"{file.name} {what}.", hint)


def refuse_unsafe_torchscript(file: File) -> None:
    for name, content in _members(file, (".py",)):
        if _FILE_OPERATORS.search(content):
            raise _unsafe(file, f"reads or writes files, in {name}")


def refuse_unsafe_export(file: File) -> None:
    with zipfile.ZipFile(file.path) as archive:
        names = [name.lower() for name in archive.namelist()]
    if len(set(names)) < len(names):  # PyTorch might read another of them than was examined.
        raise _unsafe(file, "contains two files with the same name")
    if any("aotinductor" in name for name in names):
        raise _unsafe(file, "holds a library compiled by AOTInductor, which is never loaded")
    for name, content in _members(file, (".json", *_PICKLED_ENDINGS)):
        if name.lower().endswith(_PICKLED_ENDINGS):
            _vet_pickle(file, name, content)
        elif "/extra/" not in name:
            try:
                _vet_description(file, "", json.loads(content))
            except (ValueError, SyntaxError, RecursionError) as error:
                raise file.damaged(gist(error)) from error


def _members(file: File, endings: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
    try:
        with zipfile.ZipFile(file.path) as archive:
            yield from ((name, archive.read(name)) for name in archive.namelist() if name.lower().endswith(endings))
    except zipfile.BadZipFile as error:
        raise file.damaged(gist(error)) from error


def _vet_pickle(file: File, name: str, content: bytes) -> None:
    try:
        if content:
            torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise _unsafe(file, f"needs unrestricted unpickling, for {name}") from error


def _vet_description(file: File, key: str, value: Any) -> None:
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            if key in ("config", "tensor_values", "sym_int_values"):  # These go by name.
                _vet_description(file, "name", inner_key)
            elif key == "range_constraints":  # These go by size, which may be derived from another.
                _vet_description(file, "expr_str", inner_key)
            if inner_key != "metadata":
                _vet_description(file, inner_key, inner)
    elif isinstance(value, list):
        for inner in value:
            _vet_description(file, key, inner)
    elif value and (fault := _fault_in(key, value)):
        raise _unsafe(file, fault)


def _fault_in(key: str, value: Any) -> str | None:
    text = str(value)
    if key == "use_pickle" or (key == "path_name" and not re.fullmatch(r"(weight|tensor)_\d+", text)):
        return "needs unrestricted unpickling, for a weight or constant that is not a plain tensor"
    if key in ("target", "as_operator") and (not _OPERATOR.fullmatch(text) or _DANGEROUS_OPERATOR.fullmatch(text)):
        return f"calls {text[:80]}, which is not a tensor operator"
    if key == "expr_str" and not _is_size_expression(text):
        return f"has code where a size belongs: {text[:80]}"
    if key in ("in_spec", "out_spec") and re.search("__enum__|default_factory", text):
        return "imports a module to describe its inputs or outputs"
    if key in _NAME_KEYS and not _PLAIN_NAME.fullmatch(text):
        return f"has code where a name belongs: {text[:80]}"
    return None


def _is_size_expression(text: str) -> bool:
    for node in ast.walk(ast.parse(text, mode="eval")):
        if not isinstance(node, (*_SIZE_SYNTAX, *_SIZE_ARITHMETIC)):
            return False
        if isinstance(node, ast.Call) and not (
            isinstance(node.func, ast.Name) and _SIZE_FUNCTIONS.fullmatch(node.func.id)
        ):
            return False
        # SymPy evaluates a string that is given to most of its functions.
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and not re.fullmatch(r"[\w.+-]+", node.value):
            return False
    return True
