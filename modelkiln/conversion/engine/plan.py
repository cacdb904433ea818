"""All that the GPU stage needs, made while the original can still be run."""

from dataclasses import dataclass

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Options, Profile, TensorRTOptions
from modelkiln.contract.report import Engine, OutputCheck
from modelkiln.conversion.build.builder import Result
from modelkiln.conversion.check.comparison import Comparer
from modelkiln.conversion.check.reference import Reference, Trial
from modelkiln.conversion.check.trials.samples import Samples
from modelkiln.conversion.engine.profiles import Profiler
from modelkiln.conversion.engine.trtexec import trtexec_line
from modelkiln.conversion.sources.interface import Source, Traits


@dataclass(frozen=True)
class EnginePlan:
    """The profiles, each with its trials. A model that could not be checked has no trials."""

    profiles: list[Profile]
    trials_by_profile: list[list[Trial]]

    @property
    def trials(self) -> list[Trial]:
        return [trial for own in self.trials_by_profile for trial in own]

    def as_reported(self, built_from: str, first_trial: int, traits: Traits, options: TensorRTOptions) -> Engine:
        """`first_trial` is the number in validation.npz from which the trials are stored."""
        numbers = iter(range(first_trial, first_trial + len(self.trials)))
        return Engine(
            built_from=built_from,
            profiles=self.profiles,
            trials=[[next(numbers) for _ in own] for own in self.trials_by_profile],
            rounding_step=traits.resolution,
            output_steps=traits.output_steps,
            trtexec=trtexec_line(built_from, self.profiles, options),
        )


def plan_engine(
    source: Source, result: Result, options: Options, samples: Samples | None, seconds: float
) -> EnginePlan:
    """Choose the profiles and check the model at their shapes. If it differs there, its verdict becomes `failed`."""
    assert options.engine
    profiler = Profiler(source, result, samples)
    planned = profiler.plan(options.engine.profiles)
    result.decisions.extend(dict.fromkeys(profiler.decisions))
    result.warnings.extend(profiler.warnings)
    is_checked = result.verdict.validation.verdict == "passed"
    plan = EnginePlan([profile for profile, _ in planned], [trials for _, trials in planned if is_checked])
    if is_checked:
        _check_at_the_profiles(source, result, options, plan.trials, seconds)
    return plan


def _check_at_the_profiles(
    source: Source, result: Result, options: Options, trials: list[Trial], seconds: float
) -> None:
    verdict, validation = result.verdict, result.verdict.validation
    assert verdict.runner
    reference = Reference(source, result.shapes, verdict.candidate.layouts)
    comparison = Comparer(
        verdict.runner, verdict.candidate, verdict.finished, reference, source.traits, options.validation, seconds
    ).run(trials)
    validation.trials += len(trials)
    validation.outputs = _worst_of(validation.outputs, comparison.outputs)
    validation.inner_tensors = _worst_of(validation.inner_tensors, comparison.inner_tensors)
    if mismatch := comparison.mismatch:
        sizes = listed(f"{name} {list(array.shape)}" for name, array in mismatch.trial.feed.items())
        validation.verdict = "failed"
        validation.reason = f"{mismatch.tensor} {mismatch.description}, on {mismatch.trial.description} ({sizes})."
        verdict.trials = [*verdict.trials, *trials]  # So that the fault can be reproduced from validation.npz.
        hint = (
            "Do not use this model.onnx at such shapes. Narrow `tensorrt.profiles`, and report the fault with job.log."
        )
        message = f"The ONNX model does not match the original. {validation.reason}"
        raise ModelkilnError("validation_failed", message, hint, tensor=mismatch.tensor)


def _worst_of(first: list[OutputCheck], second: list[OutputCheck]) -> list[OutputCheck]:
    def larger(one: float | None, other: float | None) -> float | None:
        return None if one is None or other is None else max(one, other)

    merged = {check.name: check for check in first}
    for check in second:
        earlier = merged.get(check.name, check)
        merged[check.name] = OutputCheck(
            name=check.name,
            max_abs_error=larger(earlier.max_abs_error, check.max_abs_error),
            tolerance_used=larger(earlier.tolerance_used, check.tolerance_used),
            passed=earlier.passed and check.passed,
        )
    return list(merged.values())
