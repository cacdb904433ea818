"""The original for a PyTorch upload."""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch

from modelkiln.conversion.core.original import Original, Untouched
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.sources.pytorch.first_run import run_program
from modelkiln.conversion.sources.pytorch.program import Program
from modelkiln.conversion.sources.pytorch.quantised_kernels import QuantisedKernels


class TorchOriginal(Original):
    """The program in PyTorch, in eval mode. `result_names` has a name for each tensor that it returns."""

    def __init__(
        self, program: Program, signature: Signature, result_names: Sequence[str], kernels: QuantisedKernels | None
    ) -> None:
        self._program, self.signature, self._result_names, self._kernels = program, signature, result_names, kernels

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        tensors = [torch.from_numpy(np.array(feed[name])) for name in self.signature.input_names]
        with self._kernels or contextlib.nullcontext():
            results = dict(zip(self._result_names, run_program(self._program, tensors).values(), strict=True))
        return {name: results[name] for name in names}

    def untouched(self) -> Untouched | None:
        if not self._kernels:
            return None
        upload = TorchOriginal(self._program, self.signature, self._result_names, None)
        return Untouched(upload, differs_because=self._kernels.cause)
