"""Save and restore the buffers and attributes that a model changes."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch

Contents = dict[str, Any]  # By name. Each is a tensor, a number, None, or a tuple or a list of such.


class Store(Protocol):
    """A model whose buffers and attributes have names."""

    def read(self, name: str) -> Any: ...

    def write(self, name: str, content: Any) -> None:
        """Bind the name to another object."""


class Memory:
    """Some of a model's buffers and attributes, with the contents that they have when this is made."""

    def __init__(self, store: Store, names: Iterable[str] = ()) -> None:
        self._store = store
        self._objects = {name: _in_new_lists(store.read(name)) for name in names}
        self.saved = copied(self._objects)

    def current(self) -> Contents:
        return copied({name: self._store.read(name) for name in self.saved})

    def assign(self, contents: Mapping[str, Any]) -> None:
        for name, content in contents.items():
            self._store.write(name, content)

    def restore(self) -> None:
        """The tensors that it had are filled again, so that those which shared their memory still do."""
        for name, content in self._objects.items():
            for tensor, saved in zip(parts(content), parts(self.saved[name]), strict=True):
                if isinstance(tensor, torch.Tensor) and not torch.equal(tensor, saved):
                    (tensor if tensor.shape == saved.shape else tensor.resize_as_(saved)).detach().copy_(saved)
            self._store.write(name, _in_new_lists(content))


def parts(content: Any) -> list[Any]:
    """The elements of nested tuples and lists. Anything else is its own only part."""
    return [part for inner in content for part in parts(inner)] if isinstance(content, list | tuple) else [content]


def mapped(content: Any, change: Callable[[Any], Any]) -> Any:
    """New tuples and lists of the same form, with each part changed in order."""
    if not isinstance(content, list | tuple):
        return change(content)
    inner = [mapped(each, change) for each in content]
    return type(content)._make(inner) if hasattr(content, "_make") else type(content)(inner)


def _in_new_lists(content: Any) -> Any:
    return mapped(content, lambda part: part)


def copied(contents: Mapping[str, Any]) -> Contents:
    return {
        name: mapped(content, lambda part: part.detach().clone() if isinstance(part, torch.Tensor) else part)
        for name, content in contents.items()
    }


def share_memory(content: Any, other: Any) -> bool:
    """Whether a tensor in each reaches into the same range of bytes."""
    pairs = itertools.product(_byte_ranges(content), _byte_ranges(other))
    return any(one.start < second.stop and second.start < one.stop for one, second in pairs)


def _byte_ranges(content: Any) -> Iterator[range]:
    for tensor in (part for part in parts(content) if isinstance(part, torch.Tensor)):
        if tensor.layout == torch.strided and not tensor.is_nested and tensor.numel():
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            yield range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())
