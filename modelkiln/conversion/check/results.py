"""What the check finds, and how that goes into the report."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from modelkiln.contract.errors import listed
from modelkiln.contract.report import OutputCheck, Validation
from modelkiln.conversion.check.agreement import Agreement, overall
from modelkiln.conversion.check.difference import Difference
from modelkiln.conversion.core.runner import Runner
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.core.trial import Call, Trial


@dataclass(frozen=True)
class CallInTrial:
    """One of a trial's calls, with the calls that lead up to it."""

    trial: Trial
    position: int

    @property
    def call(self) -> Call:
        return self.trial.calls[self.position]

    def rerun(self, runner: Runner, names: Sequence[str], feed: Tensors) -> Tensors:
        """Bring a runner to the state that it had before this call, and run it on `feed`."""
        runner.reset()
        for earlier in self.trial.original_feeds[: self.position]:
            runner.run({name: array for name, array in earlier.items() if name in feed}, [])  # Spare rows, if it has.
        return runner.run(feed, names)

    def __str__(self) -> str:
        sizes = listed(f"{name} {shape}" for name, shape in self.call.input_sizes.items())
        return f"{f'call {self.position + 1} of ' * (len(self.trial.calls) > 1)}{self.trial.description} ({sizes})"


@dataclass(frozen=True)
class TensorResult:
    """The comparison of one tensor on one call."""

    name: str
    difference: Difference
    place: CallInTrial
    agreement: Agreement | None = None  # For a candidate that may lose some precision.


@dataclass(frozen=True)
class Mismatch:
    """The reason why a check failed."""

    tensor: str | None  # None if the candidate did not run.
    description: str
    place: CallInTrial

    def __str__(self) -> str:
        return f"{self.tensor or 'It'} {self.description.rstrip('.')}, on {self.place}."


@dataclass(frozen=True)
class Tie(Mismatch):
    """A difference on a call whose result rounding decides. `warning` says how it does."""

    warning: str


@dataclass
class Comparison:
    """The outcome of a check."""

    output_results: list[TensorResult] = field(default_factory=list)
    intermediate_results: list[TensorResult] = field(default_factory=list)
    weak_outputs: dict[str, str] = field(default_factory=dict)  # Those whose agreement shows little, and why.
    run_failure: Mismatch | None = None
    # The differences whose cause was shown: by the output and the cause, the first call that had one.
    explained: dict[tuple[str, str], CallInTrial] = field(default_factory=dict)
    ties: list[Tie] = field(default_factory=list)

    @property
    def mismatch(self) -> Mismatch | None:
        """A run that failed, else the first tensor that is too far off, else one whose errors add up to too much."""
        if self.run_failure:
            return self.run_failure
        results = [*self.output_results, *self.intermediate_results]
        failed = {name for name, own in _by_name(self.output_results).items() if _share_used(own) > 1}
        wrong = [each for each in results if not each.difference.acceptable] or [
            each for each in results if each.name in failed and each.difference.tolerance_used
        ]
        return Mismatch(wrong[0].name, wrong[0].difference.description, wrong[0].place) if wrong else None

    @property
    def tolerance_used(self) -> float:
        """The worst output's error, as a share of what is allowed."""
        return math.inf if self.run_failure else max(map(_share_used, _by_name(self.output_results).values()))

    @property
    def worst_place(self) -> CallInTrial:
        return (self.run_failure or max(self.output_results, key=lambda each: each.difference.tolerance_used)).place

    def __add__(self, other: "Comparison") -> "Comparison":
        """The outcome of two checks of the same outputs. An output is weak only if it was in both."""
        return Comparison(
            self.output_results + other.output_results,
            self.intermediate_results + other.intermediate_results,
            {name: why for name, why in self.weak_outputs.items() if name in other.weak_outputs},
            self.run_failure or other.run_failure,
            other.explained | self.explained,
            self.ties + other.ties,
        )

    def write_into(self, validation: Validation) -> None:
        """Set the verdict, its reason and each tensor's figures."""
        mismatch = self.mismatch
        validation.verdict, validation.reason = ("failed", str(mismatch)) if mismatch else ("passed", None)
        validation.outputs = _summaries(self.output_results)
        longest = max((len(result.place.trial.calls) for result in self.output_results), default=1)
        validation.longest_sequence = longest if longest > 1 else None
        validation.inner_tensors = _summaries(self.intermediate_results)
        self.write_causes_into(validation)

    def write_causes_into(self, validation: Validation) -> None:
        """Add the differences that were excused, and the ties."""
        for (name, cause), place in self.explained.items():
            if not any(
                said.startswith(f"{name} differs") and said.endswith(f"{cause}.") for said in validation.explained
            ):
                validation.explained.append(f"{name} differs on {place}, but {cause}.")
        validation.edge_differences += [str(tie) for tie in self.ties if str(tie) not in validation.edge_differences]

    def warnings(self, artifact: str | None = None) -> list[str]:
        """A sentence on each weak output. `artifact` names the candidate, unless that is the ONNX model itself."""
        where, besides = (f" in {artifact}", "") if artifact else ("", ", and no earlier tensor gave better evidence")
        return [
            f"The check of {name}{where} is weak: it was {why} on every input tried{besides}. "
            "Send `samples` of real inputs."
            for name, why in self.weak_outputs.items()
        ]


def described(mismatches: Sequence[Mismatch]) -> str:
    """The trials of these mismatches, for a message. Each is in quotes, since it may have commas of its own."""
    return listed(dict.fromkeys(f'"{each.place.trial.description}"' for each in mismatches), limit=6)


def tie_warnings(ties: Sequence[Tie]) -> list[str]:
    by_warning = defaultdict(list)
    for tie in ties:
        by_warning[tie.warning].append(tie)
    return [
        f"{warning} That changed {listed(dict.fromkeys(str(tie.tensor) for tie in own))} on {described(own)}. "
        "Noise of the size of rounding errors changes the same values."
        for warning, own in by_warning.items()
    ]


def _by_name(results: Sequence[TensorResult]) -> dict[str, list[TensorResult]]:
    grouped = defaultdict(list)
    for result in results:
        grouped[result.name].append(result)
    return grouped


def _share_used(results: Sequence[TensorResult]) -> float:
    shares = [result.difference.tolerance_used for result in results]
    return sum(shares) if any(result.difference.is_cumulative for result in results) else max(shares)


def _summaries(results: Sequence[TensorResult]) -> list[OutputCheck]:
    summaries = []
    for name, own in _by_name(results).items():
        error, used = max(result.difference.max_abs_error for result in own), _share_used(own)
        summaries.append(
            OutputCheck(
                name=name,
                max_abs_error=error if math.isfinite(error) else None,
                tolerance_used=used if math.isfinite(used) else None,
                passed=used <= 1,
                **overall([result.agreement for result in own]),
            )
        )
    return summaries
