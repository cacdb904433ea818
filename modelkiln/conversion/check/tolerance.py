"""How far a candidate's results may be from the original's."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from modelkiln.contract.options import Precision, ValidationOptions
from modelkiln.conversion.check.difference import Allowance
from modelkiln.conversion.check.loss_budget import LossBudget, LossLimits
from modelkiln.conversion.core.original import Rounding
from modelkiln.conversion.core.tensors import Array

_APPROXIMATION_ERROR = 4 * float(np.finfo(np.float32).eps)  # That of a sigmoid or the like in ONNX Runtime.
_EDGE_FLOOR = 1e-5
# Of an output's largest value over all trials.
_LOSSY_FLOOR = 1e-5
_LOSSY_APPROXIMATED_FLOOR = 1e-2

LOSS_LIMITS: dict[Precision, LossLimits] = {
    # Real numbers get the usual tolerance. A tie cannot be traced in an engine, so a rare one is allowed for.
    "fp32": LossLimits(typical=0, largest=0, unequal=0.001),
    "fp16": LossLimits(typical=0.01, largest=0.02, unequal=0.01),
    "bf16": LossLimits(typical=0.05, largest=0.1, unequal=0.05),
    "int8": LossLimits(typical=0.15, largest=0.5, unequal=0.1),
}


@dataclass(frozen=True)
class Tolerance:
    """The tolerance of a whole check. By default it allows for float32 rounding and nothing more."""

    options: ValidationOptions = field(default_factory=ValidationOptions)
    rounding: Rounding = field(default_factory=Rounding)  # The original's.
    approximated: Collection[str] = ()  # The tensors that come straight from a sigmoid or the like.
    loss: LossLimits | None = None  # What a reduced model or an engine may lose besides.
    # Set for edge trials: each output's size on ordinary inputs. An output that all but vanishes is judged by that.
    ordinary_scales: Mapping[str, float] | None = None

    @property
    def is_for_edges(self) -> bool:
        return self.ordinary_scales is not None

    def for_tensor(self, name: str, expected: Sequence[Array] = ()) -> Allowance:
        """The allowance for one tensor, whose values in the original over all trials are `expected`."""
        step, is_approximated = self.rounding.output_steps.get(name, 0), name in self.approximated
        least = _APPROXIMATION_ERROR * is_approximated + _EDGE_FLOOR * (self.ordinary_scales or {}).get(name, 0)
        exact = Allowance(self.options, self.rounding.resolution, step, least)
        if self.loss is None or not expected:
            return exact
        budget = LossBudget.of(expected, self.loss, self.rounding.resolution)
        # Nothing upstream can be compared instead, so the floor shrinks with the output. Otherwise zeros would pass.
        floor = budget.largest * (_LOSSY_APPROXIMATED_FLOOR if is_approximated else _LOSSY_FLOOR)
        return replace(exact, floor=min(_APPROXIMATION_ERROR, floor), budget=budget)
