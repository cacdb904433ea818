"""All that the GPU stage needs, made while the original can still be run."""

from dataclasses import dataclass

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import Options, Profile, TensorRTOptions
from modelkiln.contract.report import Engine, Findings
from modelkiln.conversion.build.validated_model import ValidatedModel
from modelkiln.conversion.build.validation import tolerance_for
from modelkiln.conversion.check.comparison import check
from modelkiln.conversion.check.reference import Reference
from modelkiln.conversion.check.tolerance import Tolerance
from modelkiln.conversion.check.trials.samples import Samples
from modelkiln.conversion.core.original import Original, Rounding
from modelkiln.conversion.core.trial import Trial
from modelkiln.conversion.engine.profiles import Profiler
from modelkiln.conversion.engine.trtexec import trtexec_line


@dataclass(frozen=True)
class EnginePlan:
    """The profiles, each with its trials. A model that could not be checked has no trials."""

    profiles: list[Profile]
    trials_by_profile: list[list[Trial]]

    @property
    def trials(self) -> list[Trial]:
        return [trial for own in self.trials_by_profile for trial in own]

    def as_reported(self, built_from: str, first_trial: int, rounding: Rounding, options: TensorRTOptions) -> Engine:
        """The plan as the report has it. Its trials are stored in validation.npz from number `first_trial` on."""
        numbers = iter(range(first_trial, first_trial + len(self.trials)))
        return Engine(
            built_from=built_from,
            profiles=self.profiles,
            trials=[[next(numbers) for _ in own] for own in self.trials_by_profile],
            rounding_step=rounding.resolution,
            output_steps=dict(rounding.output_steps),
            trtexec=trtexec_line(built_from, self.profiles, options),
        )


def plan_engine(
    original: Original, result: ValidatedModel, options: Options, samples: Samples | None, findings: Findings
) -> EnginePlan:
    """Choose the profiles and check the model at their shapes. If it differs there, its verdict becomes `failed`."""
    assert options.engine
    reference = Reference(original, result.shapes, result.candidate.layouts, pins=result.pins)
    profiler = Profiler(reference, result, samples)
    planned = profiler.plan(options.engine.profiles)
    findings.decisions += dict.fromkeys(profiler.decisions)
    findings.warnings += profiler.warnings
    plan = EnginePlan([profile for profile, _ in planned], [trials for _, trials in planned if result.has_passed])
    if result.has_passed:
        _check_at_the_profiles(
            reference, result, plan.trials, tolerance_for(original, result.file.model, options.validation)
        )
    return plan


def _check_at_the_profiles(
    reference: Reference, result: ValidatedModel, trials: list[Trial], tolerance: Tolerance
) -> None:
    assert result.runner and result.comparison
    result.comparison += check(reference, result.runner, trials, tolerance)
    result.comparison.write_into(result.validation)
    result.validation.trials += len(trials)
    if mismatch := result.comparison.mismatch:
        result.trials += trials  # So that the fault can be reproduced from validation.npz.
        hint = (
            "Do not use this model.onnx at such shapes. Narrow `tensorrt.profiles`, and report the fault with job.log."
        )
        message = f"The ONNX model does not match the original. {mismatch}"
        raise ModelkilnError("validation_failed", message, hint, tensor=mismatch.tensor)
