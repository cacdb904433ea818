"""A module together with the way to call it, and the original that runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from modelkiln.contract.errors import gist
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory
from modelkiln.conversion.core.original import Original
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors, digest_of
from modelkiln.conversion.sources.pytorch.eager.snapshot import Snapshot
from modelkiln.conversion.sources.pytorch.program import named_results


@dataclass(frozen=True)
class EagerModel:
    """A module in eval mode. `call` takes it, and tensors by the names of the result's inputs."""

    module: torch.nn.Module
    call: Callable[[Any, Mapping[str, torch.Tensor]], Any]
    is_called_in_order: bool = False  # Whether the inputs are the first arguments of its forward(), in their order.

    def run(self, feed: Tensors) -> Tensors:
        """Call it as it was loaded. Some models rebuild themselves for one input, and would then stay so."""
        with Snapshot(self.module):
            return self.step(feed)

    def step(self, feed: Tensors) -> Tensors:
        """Call it, and keep whatever the call changes. Raises `RunError`."""
        try:
            with torch.no_grad():
                return named_results(self.call(self.module, as_tensors(feed)))
        except MemoryError:
            raise
        except Exception as error:  # A model's code raises whatever it trips over.
            kind = RunOutOfMemory if "can't allocate memory" in str(error) else RunError
            raise kind(f"{type(error).__name__}: {gist(error)}") from error

    def takes(self, feed: Tensors) -> bool:
        try:
            self.run(feed)
        except RunError:
            return False
        return True


def as_tensors(feed: Tensors) -> dict[str, torch.Tensor]:
    """Copies of the arrays, since a model may write to its inputs."""
    return {name: torch.from_numpy(np.array(array)) for name, array in feed.items()}


def are_the_same(results: Tensors, others: Tensors) -> bool:
    return results.keys() == others.keys() and all(
        array.shape == others[name].shape and np.allclose(array, others[name], 1e-6, 0, equal_nan=True)
        for name, array in results.items()
    )


class EagerOriginal(Original):
    """The module, run as Python. `results` has its own name for each output.

    Each of the `earlier` runs stands in for one call only, since a second call is to show whether the model is random.
    """

    def __init__(
        self,
        model: EagerModel,
        signature: Signature,
        results: Mapping[str, str],
        earlier: Mapping[bytes, Tensors] | None = None,
    ) -> None:
        self._model, self.signature, self._results = model, signature, results
        self._earlier = dict(earlier or {})

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        results = self._call({name: feed[name] for name in self.signature.input_names})
        if missing := [name for name in names if self._results[name] not in results]:
            raise RunError(f"it returns no {missing[0]} for this input")
        return {name: results[self._results[name]] for name in names}

    def _call(self, feed: Tensors) -> Tensors:
        earlier = self._earlier.pop(digest_of(feed), None) if self._earlier else None
        return earlier or self._model.run(feed)


class StatefulOriginal(EagerOriginal):
    """A module that keeps all that its calls change. The exporter shares it, so between calls it is as loaded."""

    _kept: Snapshot | None = None

    def reset(self) -> None:
        self._kept = None

    def _call(self, feed: Tensors) -> Tensors:
        with Snapshot(self._model.module):
            if self._kept:
                self._kept.restore()
            results, self._kept = self._model.step(feed), Snapshot(self._model.module)
        return results
