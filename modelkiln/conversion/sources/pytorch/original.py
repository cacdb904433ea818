"""The original for a PyTorch upload."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import torch

from modelkiln.conversion.core.original import Original, Untouched
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.sources.pytorch.first_run import step_program
from modelkiln.conversion.sources.pytorch.program import Program


class TorchOriginal(Original):
    """The program in PyTorch, in eval mode. `result_names` has a name for each tensor that it returns.

    `reopen` gives a second such program, which has state of its own.
    """

    def __init__(
        self, program: Program, signature: Signature, result_names: Sequence[str], reopen: Callable[[], Program]
    ) -> None:
        self._program, self.signature, self._result_names = program, signature, result_names
        self._reopen = reopen
        self.reset()

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        tensors = [torch.from_numpy(np.array(feed[name])) for name in self.signature.input_names]
        results = dict(zip(self._result_names, step_program(self._program, tensors).values(), strict=True))
        return {name: results[name] for name in names}

    def reset(self) -> None:
        self._program.memory.restore()

    def untouched(self) -> Untouched | None:
        kernels = self._program.kernels and self._program.kernels.with_rounding()
        if not kernels:
            return None
        upload = self._reopen() if self.signature.state else copy.copy(self._program)
        upload.kernels = kernels
        runner = TorchOriginal(upload, self.signature, self._result_names, self._reopen)
        return Untouched(runner, differs_because="PyTorch rounds activations to eight bits")
