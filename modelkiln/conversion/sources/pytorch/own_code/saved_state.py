"""Find the state_dicts in a checkpoint that may be a module's, under the module's own names."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.program import Weights
from modelkiln.conversion.sources.pytorch.weights import state_dicts, tensors_in

_COMPILED = "_orig_mod."  # torch.compile puts it before the names of whatever it wraps.
_PARAMETRISED = re.compile(r"(.*)parametrizations\.(\w+)\.original([01])")


@dataclass(frozen=True)
class SavedState:
    """The part of one state_dict whose names begin with `prefix`."""

    place: str
    prefix: str
    whole: Mapping[str, Any]
    versions: Mapping[str, Any]  # By a submodule's prefix. Some modules choose by it how to read their entries.

    def __str__(self) -> str:
        return f"{self.place} under {self.prefix!r}" if self.prefix else self.place

    @property
    def entries(self) -> dict[str, Any]:
        """Its tensors, and whatever else a module has saved, as with get_extra_state()."""
        return self._under_the_prefix(self.whole)

    @property
    def weights(self) -> Weights:
        return tensors_in(self.entries)

    def load_into(self, module: torch.nn.Module) -> list[str]:
        """Returns the names of the tensors that the module has no place for."""
        state: Any = OrderedDict(self.entries)
        state._metadata = {name.rstrip("."): each for name, each in self._under_the_prefix(self.versions).items()}
        weights = self.weights
        return [name for name in module.load_state_dict(state, strict=False).unexpected_keys if name in weights]

    def _under_the_prefix(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {name.removeprefix(self.prefix): each for name, each in named.items() if name.startswith(self.prefix)}


def saved_states(content: Any, module: torch.nn.Module) -> Iterator[SavedState]:
    """Each state_dict, and each part of one behind a prefix that a wrapper such as DataParallel may have given it."""
    own = list(module.state_dict())
    first = next(iter(own), "")
    # PyTorch reads the names of its earlier weight norm into today's.
    matches = filter(None, map(_PARAMETRISED.fullmatch, own))
    newer = {f"{found[1]}{found[2]}_{'gv'[int(found[3])]}": found[0] for found in matches}
    for place, saved in state_dicts(content):
        whole = {_renamed(str(name).replace(_COMPILED, ""), newer): each for name, each in saved.items()}
        metadata = getattr(saved, "__dict__", {}).get("_metadata") or {}
        versions = {f"{name}.".lstrip(".").replace(_COMPILED, ""): each for name, each in metadata.items()}
        prefixes = (name.removesuffix(first) for name in whole if first and f".{name}".endswith(f".{first}"))
        yield from (SavedState(place, prefix, whole, versions) for prefix in dict.fromkeys(["", *prefixes]))


def _renamed(name: str, newer: Mapping[str, str]) -> str:
    ends = (old for old in newer if f".{name}".endswith(f".{old}")) if name.endswith(("_g", "_v")) else ()
    old = max(ends, key=len, default="")
    return name.removesuffix(old) + newer[old] if old else name
