"""A decoder's key-value cache as plain tensors, which a graph can take and give."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from modelkiln.conversion.core.state import State
from modelkiln.conversion.core.tensors import BATCH, Tensors

PAST, PRESENT = "past_key_values", "present"  # The names that other exporters and runtimes use.
_PARTS = {"key": "keys", "value": "values"}  # By their names in the result, the library's.


def unknown_kind(cache: Any) -> str | None:
    """The name of the class that makes a cache more than keys and values for each token, if there is one."""
    if type(cache) is not transformers.DynamicCache:
        return type(cache).__name__
    kinds = (type(layer) for layer in cache.layers if type(layer) is not DummyLayer)
    return next((kind.__name__ for kind in kinds if kind not in (DynamicLayer, DynamicSlidingWindowLayer)), None)


def has_attention(cache: Any) -> bool:
    """Whether any layer of a cache holds keys and values."""
    return any(isinstance(layer, DynamicLayer) for layer in getattr(cache, "layers", ()))


class _TensorLayer(DynamicLayer):
    """One layer's cache, with no branch on a length: a trace of it holds for an empty cache and for a full window."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, window: int | None, tokens_seen: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values, self.is_initialized = keys, values, True
        self.dtype, self.device, self.is_sliding = keys.dtype, keys.device, window is not None
        self._window, self._tokens_seen, self._tokens_held = window, tokens_seen, keys.shape[-2]

    def update(self, key_states: Any, value_states: Any, *_args: Any, **_kwargs: Any) -> tuple[Any, Any]:
        keys, values = super().update(key_states, value_states)
        self._tokens_seen, self._tokens_held = self._tokens_seen + key_states.shape[-2], keys.shape[-2]
        if self._window:  # The next token sees itself and so many before it.
            self.keys, self.values = (each[:, :, 1 - self._window :] for each in (keys, values))
        return keys, values

    def get_seq_length(self) -> int:
        return self._tokens_seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._tokens_held + query_length, self._tokens_seen - self._tokens_held


@dataclass(frozen=True)
class CacheLayout:
    """The layers of a model's cache."""

    count: int
    windows: Mapping[int, int | None]  # For each layer that is in use: its sliding window, if it has one.

    @classmethod
    def of(cls, cache: Any) -> "CacheLayout":
        used = {number: layer for number, layer in enumerate(cache.layers) if getattr(layer, "is_initialized", False)}
        return cls(len(cache.layers), {at: getattr(layer, "sliding_window", None) for at, layer in used.items()})

    def tensors(self, cache: Any, prefix: str) -> dict[str, torch.Tensor]:
        return {
            f"{prefix}.{number}.{part}": getattr(cache.layers[number], attribute)
            for number in self.windows
            for part, attribute in _PARTS.items()
        }

    def state(self, example: Tensors, batch: int | str) -> list[State]:
        """The pieces of state, for a cache like `example`, which has them by their inputs' names."""
        pieces = []
        for number, window in self.windows.items():
            length = "past_sequence" if window is None else f"past_window_{window}"
            for name in (f"{number}.{part}" for part in _PARTS):
                array = example[f"{PAST}.{name}"]
                shape = [batch, array.shape[1], length, array.shape[3]]
                empty = array[: 1 if batch == BATCH else None, :, :0].copy()
                pieces.append(State(f"{PAST}.{name}", f"{PRESENT}.{name}", empty, shape))
        return pieces

    def longest(self, tensors: Mapping[str, torch.Tensor]) -> int:
        """How many tokens the layer with the widest view holds."""
        number = max(self.windows, key=lambda number: self.windows[number] or math.inf)
        return tensors[f"{PAST}.{number}.key"].shape[-2]

    def cache(self, tensors: Mapping[str, torch.Tensor], tokens_seen: int) -> Any:
        """The library's kind of cache, holding the graph's inputs."""
        cache = transformers.DynamicCache()
        cache.layers = [DynamicLayer() for _ in range(self.count)]  # type: ignore[no-untyped-call]
        for number, window in self.windows.items():
            keys, values = (tensors[f"{PAST}.{number}.{part}"] for part in _PARTS)
            cache.layers[number] = _TensorLayer(keys, values, window, tokens_seen)
        return cache
