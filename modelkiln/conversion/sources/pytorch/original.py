"""The original for a PyTorch upload."""

import copy
from collections.abc import Sequence

import numpy as np
import torch

from modelkiln.conversion.core.original import Original, Untouched
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.sources.pytorch.first_run import run_program
from modelkiln.conversion.sources.pytorch.program import Program


class TorchOriginal(Original):
    """The program in PyTorch, in eval mode. `result_names` has a name for each tensor that it returns."""

    def __init__(self, program: Program, signature: Signature, result_names: Sequence[str]) -> None:
        self._program, self.signature, self._result_names = program, signature, result_names

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        tensors = [torch.from_numpy(np.array(feed[name])) for name in self.signature.input_names]
        results = dict(zip(self._result_names, run_program(self._program, tensors).values(), strict=True))
        return {name: results[name] for name in names}

    def untouched(self) -> Untouched | None:
        upload = copy.copy(self._program)
        upload.kernels = upload.kernels and upload.kernels.with_rounding()
        if not upload.kernels:
            return None
        runner = TorchOriginal(upload, self.signature, self._result_names)
        return Untouched(runner, differs_because="PyTorch rounds activations to eight bits")
