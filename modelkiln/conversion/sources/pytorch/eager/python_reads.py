"""Find where a model's code takes a tensor's value or size into Python, which a trace then holds as a constant."""

import contextlib
import functools
import itertools
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from modelkiln.conversion.sources.pytorch.eager.size_formulas import Formula, applied
from modelkiln.conversion.sources.pytorch.eager.source_lines import lines_that_only_check, lines_whose_errors_are_caught

_BRANCHES = {"__bool__", "__contains__", "is_nonzero", "equal", "allclose"}
_NUMBERS = {"__int__", "__index__", "__float__", "__len__", "item", "tolist", "numpy", "__array__", "__format__"}
_SIZES = {"size", "numel", "nelement", "__len__"}
_OF_THE_SHAPE_ALONE = {"new_empty", "new_full", "new_ones", "new_zeros", "full_like", "ones_like", "zeros_like"}
_OF_THE_FIRST_ALONE = {"expand_as", "reshape_as", "to", "type_as", "view_as"}
_SELECTIONS = {"argwhere", "masked_select", "nms", "nonzero", "unique", "unique_consecutive"}
_TORCH = str(Path(torch.__file__).parent)
_INSTALLED = (str(Path(_TORCH).parent), sysconfig.get_path("stdlib"), str(Path(__file__).parents[3]))
_DISPATCH = (__file__, f"{_TORCH}/_tensor.py", f"{_TORCH}/overrides.py")

# A key is looked up or written into a text. An error is no value, but whether an operator raises one.
Use = Literal["value", "key", "error"]


@dataclass(frozen=True)
class Origin:
    """What a tensor was computed from, as far as that can differ between calls."""

    is_data: bool = False  # The values of the inputs.
    is_selection: bool = False  # Those values decide its shape too.
    sizes: frozenset[int] = frozenset()  # Sizes of tensors, as they are in this call.
    formula: Formula | None = None  # Set for a single number that follows from sizes alone.


@dataclass(frozen=True)
class PythonRead:
    """One value that the code has taken out of a tensor."""

    file: str
    line: int
    answer: bool | None  # None if it is a number, and not a truth value.
    origin: Origin
    use: Use = "value"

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
        self._caller = sys._getframe(1)
        self._origins: Any = WeakIdKeyDictionary(dict.fromkeys(inputs, Origin(is_data=True)))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        operands = args[:1] if name in _OF_THE_FIRST_ALONE else _leaves((args, kwargs))
        known = [self._origins[each] for each in operands if isinstance(each, torch.Tensor) and each in self._origins]
        if not known:
            return func(*args, **kwargs)
        self._note_handlers()
        origin = _joined(known)
        formula = None if origin.is_data else self._formula(func, args, kwargs)
        result = func(*args, **kwargs)
        with _untraced():
            self._follow(name, args, result, replace(origin, formula=formula))
            if name == "split" and len(args) > 1:
                self._count_pieces(len(result), origin, *args[:2], *args[2:3] or [kwargs.get("dim", 0)])
        return result

    def _follow(self, name: str, args: Any, result: Any, origin: Origin) -> None:
        is_size = name in _SIZES or isinstance(result, torch.Size)
        if name in _BRANCHES or name in _NUMBERS:
            self._read(name, result, _of_size(result, origin) if is_size else origin)
            return
        if name in _OF_THE_SHAPE_ALONE:
            origin = Origin(origin.is_selection, origin.is_selection, frozenset(result.shape))
        elif origin.is_data and _selects(name, args):
            origin = replace(origin, is_selection=True)
        is_a_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        for each in [args[0], getattr(args[0], "_base", None)] if is_a_write else _leaves(result):
            if isinstance(each, torch.Tensor):
                self._origins[each] = _of_size(int(each), origin) if is_size else origin

    def _read(self, name: str, result: Any, origin: Origin) -> None:
        # Only the truth of a single number can be worked out again for other sizes. Any other is as good as a number.
        asked = origin.formula.operands[0] if origin.formula and name in ("__bool__", "is_nonzero") else None
        is_known = asked and not any(isinstance(size, bool) for size in asked.sizes)
        answer = result if name in _BRANCHES and (is_known or origin.is_data) else None
        self._note(answer, replace(origin, formula=asked), "key" if name == "__format__" else "value")

    def _count_pieces(self, count: int, origin: Origin, whole: torch.Tensor, step: Any, dim: int) -> None:
        """A trace holds the number of pieces that a tensor is split into, so one more is a branch on its size."""
        if type(step) is int:
            own = _of_size(whole.shape[dim], origin)
            self._note(False, replace(own, formula=applied(torch.gt, (own.formula, step * count), {})))

    def _formula(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Formula | None:
        """The formula for a call on single numbers that follow from sizes alone. It must be made before the call."""
        tensors = [each for each in _leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        origins = [self._origins[each] for each in tensors if each in self._origins]
        if not origins or any(each.dim() for each in tensors) or any(each.is_data for each in origins):
            return None

        def operand(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value in self._origins:
                return self._origins[value].formula or Formula((value.item(),))
            return value.clone() if isinstance(value, torch.Tensor) else value

        with _untraced():
            return applied(func, tuple(map(operand, args)), kwargs)

    def _note(self, answer: bool | None, origin: Origin, use: Use = "value") -> None:
        frame = next(_frames(), None)
        # PyTorch's own modules are written to be traced.
        if not frame or (file := frame.f_code.co_filename).startswith(f"{_TORCH}/"):
            return
        # The libraries make keys and texts of sizes only for their caches and messages.
        if frame.f_lineno not in lines_that_only_check(file) and (use != "key" or _is_the_authors(file)):
            self.reads.append(PythonRead(file, frame.f_lineno, answer, origin, use))

    def _note_handlers(self) -> None:
        """An error that the author's code catches is a branch too. The libraries catch only to explain."""
        for frame in itertools.takewhile(lambda each: each is not self._caller, _frames()):
            file, line = frame.f_code.co_filename, frame.f_lineno
            if _is_the_authors(file) and line in lines_whose_errors_are_caught(file):
                self.reads.append(PythonRead(file, line, None, Origin(), "error"))

    @contextlib.contextmanager
    def watching_keys(self) -> Iterator[None]:
        """In a trace a size is a tensor, so it matches no key of a dictionary or a set. No mode is told of that."""

        def hashed(tensor: torch.Tensor) -> int:
            if (origin := self._origins.get(tensor)) and origin.formula:
                self._note(None, origin, "key")
            return id(tensor)

        with patch.object(torch.Tensor, "__hash__", hashed):
            yield


def _frames() -> Iterator[FrameType]:
    """The callers, from the one that has called a tensor's method."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return itertools.dropwhile(lambda frame: frame.f_code.co_filename in _DISPATCH, frames)


@functools.cache
def _is_the_authors(file: str) -> bool:
    return not file.startswith(_INSTALLED)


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
    return Origin(whole.is_selection, sizes=frozenset([size]), formula=None if whole.is_selection else Formula((size,)))


def _selects(name: str, args: Any) -> bool:
    if name == "__getitem__":
        return any(isinstance(each, torch.Tensor) and each.dtype == torch.bool for each in _leaves(args[1]))
    return name in _SELECTIONS or (name == "where" and len(args) == 1)
