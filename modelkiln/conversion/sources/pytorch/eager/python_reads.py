"""Find where a model's code takes a tensor's value or size into Python, which a trace then holds as a constant."""

import ast
import contextlib
import functools
import linecache
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_BRANCHES = {"__bool__", "__contains__", "is_nonzero", "equal", "allclose"}
_NUMBERS = {"__int__", "__index__", "__float__", "__len__", "item", "tolist", "numpy", "__array__"}
_COMPARISONS = {name for stem in ("lt", "le", "gt", "ge", "eq", "ne") for name in (stem, f"__{stem}__")}
_SIZES = {"size", "numel", "nelement", "__len__"}
_OF_THE_SHAPE_ALONE = {"new_empty", "new_full", "new_ones", "new_zeros", "full_like", "ones_like", "zeros_like"}
_OF_THE_FIRST_ALONE = {"expand_as", "reshape_as", "to", "type_as", "view_as"}
_SELECTIONS = {"argwhere", "masked_select", "nms", "nonzero", "unique", "unique_consecutive"}
_MESSAGES = {"debug", "info", "print", "warn", "warning", "warning_once"}
_TORCH = str(Path(torch.__file__).parent)
_DISPATCH = (__file__, f"{_TORCH}/_tensor.py", f"{_TORCH}/overrides.py")


@dataclass(frozen=True)
class Origin:
    """What a tensor was computed from, as far as that can differ between calls."""

    is_data: bool = False  # The values of the inputs.
    is_selection: bool = False  # Those values decide its shape too.
    sizes: frozenset[int] = frozenset()  # Sizes of tensors, as they are in this call.
    compared: tuple[float, float] | None = None  # Set for a comparison of a size with a constant: the two.


@dataclass(frozen=True)
class PythonRead:
    """One value that the code has taken out of a tensor."""

    file: str
    line: int
    answer: bool | None  # None if it is a number, and not a truth value.
    origin: Origin

    @property
    def is_branch(self) -> bool:
        return self.answer is not None

    @property
    def place(self) -> str:
        return f"{Path(self.file).name} at line {self.line}"


class PythonReads(TorchFunctionMode):
    """While it is active in a trace, it lists the reads that follow from the inputs and can change the results."""

    def __init__(self, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.reads: list[PythonRead] = []
        self._origins: Any = WeakIdKeyDictionary(dict.fromkeys(inputs, Origin(is_data=True)))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        operands = args[:1] if name in _OF_THE_FIRST_ALONE else _leaves((args, kwargs))
        known = [self._origins[each] for each in operands if isinstance(each, torch.Tensor) and each in self._origins]
        if known:
            with _untraced():
                self._follow(name, args, result, _joined(known))
        return result

    def _follow(self, name: str, args: Any, result: Any, origin: Origin) -> None:
        is_size = name in _SIZES or isinstance(result, torch.Size)
        if name in _BRANCHES or name in _NUMBERS:
            self._note(result if name in _BRANCHES else None, _of_size(result, origin) if is_size else origin)
            return
        if name in _OF_THE_SHAPE_ALONE:
            origin = Origin(origin.is_selection, origin.is_selection, frozenset(result.shape))
        elif origin.is_data and _selects(name, args):
            origin = replace(origin, is_selection=True)
        origin = replace(origin, compared=self._compared(args) if name in _COMPARISONS and not origin.is_data else None)
        is_a_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        for each in [args[0], getattr(args[0], "_base", None)] if is_a_write else _leaves(result):
            if isinstance(each, torch.Tensor):
                self._origins[each] = _of_size(int(each), origin) if is_size else origin

    def _compared(self, args: Any) -> tuple[float, float] | None:
        """A size and what it is held against: a number, a buffer's size, or else the larger of two sizes."""
        numbers = [
            each for each in args[:2] if isinstance(each, int | float) or (torch.is_tensor(each) and not each.dim())
        ]
        if len(numbers) < 2:
            return None
        size, limit = sorted(
            numbers, key=lambda each: (not (torch.is_tensor(each) and each in self._origins), float(each))
        )
        return float(size), float(limit)

    def _note(self, answer: bool | None, origin: Origin) -> None:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_filename in _DISPATCH:
            frame = frame.f_back
        # PyTorch's own modules are written to be traced.
        if not frame or (file := frame.f_code.co_filename).startswith(f"{_TORCH}/"):
            return
        if frame.f_lineno not in _lines_that_only_check(file):
            self.reads.append(PythonRead(file, frame.f_lineno, answer, origin))


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def _leaves(value: Any) -> list[Any]:
    """While tracing, a shape holds tensors, and so may the bounds of a slice."""
    leaves = [value] if isinstance(value, torch.Tensor) else tree_leaves(value)
    parts = (each if isinstance(each, torch.Size) else _bounds(each) for each in leaves)
    return [leaf for part in parts for leaf in part]


def _bounds(value: Any) -> tuple[Any, ...]:
    return (value.start, value.stop) if isinstance(value, slice) else (value,)


def _joined(origins: list[Origin]) -> Origin:
    if len(origins) == 1:
        return origins[0]
    is_data = any(each.is_data for each in origins)
    sizes = frozenset[int]().union(*(each.sizes for each in origins if not is_data))
    return Origin(is_data, any(each.is_selection for each in origins), sizes)


def _of_size(size: int, whole: Origin) -> Origin:
    return Origin(is_data=whole.is_selection, sizes=frozenset([size]))


def _selects(name: str, args: Any) -> bool:
    if name == "__getitem__":
        return any(isinstance(each, torch.Tensor) and each.dtype == torch.bool for each in _leaves(args[1]))
    return name in _SELECTIONS or (name == "where" and len(args) == 1)


@functools.cache
def _lines_that_only_check(file: str) -> set[int]:
    """The lines of assertions and messages, and of conditions whose other branch only raises or prints."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:
        return set()
    checks = [node.test if isinstance(node, ast.If) else node for node in nodes if _only_checks(node)]
    return {line for node in checks for line in range(node.lineno, (node.end_lineno or 0) + 1)}  # type: ignore[attr-defined]


def _only_checks(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return not node.orelse and (isinstance(node.body[-1], ast.Raise) or all(map(_only_checks, node.body)))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return ast.unparse(node.value.func).rpartition(".")[2] in _MESSAGES
    return isinstance(node, ast.Assert | ast.Raise)
