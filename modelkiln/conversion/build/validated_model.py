"""A candidate with its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Self

from modelkiln.contract.report import Optimisation, Validation
from modelkiln.conversion.build.candidate import Candidate, OnnxFile
from modelkiln.conversion.build.candidate_runner import CandidateRunner
from modelkiln.conversion.check.edge_check import EdgeResults
from modelkiln.conversion.check.reference import Pin
from modelkiln.conversion.check.results import Comparison, tie_warnings
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.trial import Trial

_STORED_BYTES = 160 * 2**20


@dataclass
class ValidatedModel:
    """A candidate as it would be delivered, with its verdict and the trials behind it."""

    candidate: Candidate
    shapes: InputShapes
    file: OnnxFile
    validation: Validation
    trials: list[Trial] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    comparison: Comparison | None = None
    needs_samples: bool = False
    optimisation: Optimisation | None = None
    runner: CandidateRunner | None = None  # It is kept if the model runs and was not found wrong.
    edges: EdgeResults = field(default_factory=EdgeResults)
    pins: Sequence[Pin] = ()
    left_out: dict[str, str] = field(default_factory=dict)  # The steps that spoil it, each with its fault.

    @property
    def doubts(self) -> list[str]:
        """Every warning about its check."""
        ties = [*(self.comparison.ties if self.comparison else ()), *self.edges.excused.ties]
        return [*self.warnings, *self.edges.warnings(), *(tie_warnings(ties) if not self.has_failed else ())]

    @property
    def stored_trials(self) -> list[Trial]:
        """The ordinary trials that go into validation.npz: as many as there is room for, and any that failed."""
        failed = self.comparison and self.comparison.mismatch and self.comparison.mismatch.place.trial
        totals = accumulate(trial.nbytes for trial in self.trials)
        return [
            trial
            for trial, total in zip(self.trials, totals, strict=True)
            if total <= _STORED_BYTES or trial is self.trials[0] or trial is failed
        ]

    @property
    def differing_trials(self) -> list[Trial]:
        """The edge trials that its warnings are about."""
        differing = (*self.edges.differences, *self.edges.excused.ties)
        return list({id(each.place.trial): each.place.trial for each in differing}.values())

    @property
    def has_passed(self) -> bool:
        return self.validation.verdict == "passed"

    @property
    def has_failed(self) -> bool:
        return self.validation.verdict == "failed"

    def fail(self, reason: str) -> Self:
        self.validation.verdict, self.validation.reason = "failed", f"{reason.rstrip('.')}."
        self.runner = None  # The next attempt needs its memory.
        return self
