"""Keep what a module holds, to see what a call changes and to undo it."""

import copy
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable
from typing import Any, Self

import torch

from modelkiln.conversion.sources.pytorch.memory import parts

_CONTAINERS = (dict, list, set, deque)
_COPY_THEMSELVES = {OrderedDict, *_CONTAINERS}  # Each module has a dozen of these, and copy.copy is slow on them.


class Attributes:
    """A module's buffers and attributes, by their paths. One that it does not have yet reads as None."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def read(self, name: str) -> Any:
        path, _, own = name.rpartition(".")
        return getattr(self._module.get_submodule(path), own, None)

    def write(self, name: str, content: Any) -> None:
        path, _, own = name.rpartition(".")
        setattr(self._module.get_submodule(path), own, content)


class Snapshot:
    """A module's attributes, submodules and buffers. Leaving it as a context puts them back.

    Parameters are too large to copy, so a write to one is noticed and cannot be undone.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._parts = [(f"{name}." * bool(name), part, _copied(vars(part))) for name, part in module.named_modules()]
        self._classes = [(part, type(part)) for _, part, _ in self._parts]  # A lazy layer's first call changes its own.
        self._versions = {name: (weight, weight._version) for name, weight in module.named_parameters()}
        values = (value for _, _, saved in self._parts for value in _flat(saved).values())
        held = parts([value for value in values if isinstance(value, torch.Tensor | list | tuple)])
        self._contents = {id(each): (each, each.data, each.clone()) for each in held if _is_plain_tensor(each)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.restore()

    def restore(self) -> None:
        for _, part, saved in self._parts:
            vars(part).clear()
            vars(part).update(_copied(saved))
        for part, own in self._classes:
            if type(part) is not own:
                part.__class__ = own
        self._refill(self._contents)

    def restore_only(self, names: Collection[str]) -> None:
        """Put back these buffers and attributes, and remove those of them that a call has added."""
        for prefix, part, saved in self._parts:
            for now, before in ((vars(part), saved), (part._buffers, saved["_buffers"])):
                for name in [name for name in now if prefix + name in names]:
                    del now[name]
                    if name in before:
                        now.update(_copied({name: before[name]}))
                        self._refill(map(id, parts(before[name])))

    def _refill(self, ids: Iterable[int]) -> None:
        """Each gets the memory that it had, so that views of one another stay so."""
        for tensor, memory, content in (self._contents[each] for each in ids if each in self._contents):
            if not tensor.is_set_to(memory):
                tensor.data = memory
            if not _are_equal(memory, content):
                once = tuple(slice(None if step else 1) for step in memory.stride())  # An expanded tensor repeats.
                memory[once].copy_(content.detach()[once])

    def changes(self) -> list[str]:
        """The names of what has other values now."""
        changed = self.written_parameters()
        for prefix, part, saved in self._parts:
            before, now = _flat(saved), _flat(vars(part))
            changed += [prefix + name for name in now if not self._is_unchanged(before.get(name), now[name])]
        return changed

    def written_parameters(self) -> list[str]:
        return [name for name, (weight, version) in self._versions.items() if weight._version != version]

    def _is_unchanged(self, before: Any, now: Any) -> bool:
        if isinstance(before, torch.Tensor) and isinstance(now, torch.Tensor):
            return _are_equal(self._contents[id(before)][-1], now) if id(before) in self._contents else before is now
        if isinstance(before, dict) and isinstance(now, dict):
            before, now = [*before.values()], [*now.values()]
        if isinstance(before, list | tuple | deque) and isinstance(now, list | tuple | deque):
            return len(before) == len(now) and all(map(self._is_unchanged, before, now))
        return before is now or (isinstance(now, int | float | str | set) and before == now)


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return attributes | {
        name: value.copy() if type(value) in _COPY_THEMSELVES else copy.copy(value)
        for name, value in attributes.items()
        if isinstance(value, _CONTAINERS)
    }


def _flat(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name != "_buffers"} | dict(attributes["_buffers"])


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and value.is_cpu and not value.is_quantized


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return torch.equal(one, other) or torch.allclose(one, other, 0, 0, equal_nan=True)
