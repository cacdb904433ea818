"""The original for a PyTorch upload."""

from collections.abc import Sequence

import numpy as np
import torch

from modelkiln.conversion.core.original import InputFacts, Original, Rounding
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.sources.pytorch.first_run import run_program
from modelkiln.conversion.sources.pytorch.program import Program

_RESOLUTIONS = {"float16": 2**-10}


class TorchOriginal(Original):
    """The program in PyTorch, in eval mode. `result_names` has a name for each tensor that it returns."""

    def __init__(
        self,
        program: Program,
        signature: Signature,
        result_names: Sequence[str],
        input_facts: InputFacts,
        random_operators: Sequence[str],
    ) -> None:
        self._program, self.signature, self._result_names = program, signature, result_names
        self.input_facts, self.random_operators = input_facts, random_operators
        self.rounding = Rounding(
            max(_RESOLUTIONS.get(spec.dtype, 0) for spec in (*signature.inputs, *signature.outputs))
        )

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        tensors = [torch.from_numpy(np.array(feed[name])) for name in self.signature.input_names]
        results = dict(zip(self._result_names, run_program(self._program, tensors).values(), strict=True))
        return {name: results[name] for name in names}
