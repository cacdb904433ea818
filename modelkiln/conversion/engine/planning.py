"""All that the GPU stage needs, made while the original can still be run."""

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import Options
from modelkiln.contract.report import Engine, Report
from modelkiln.conversion.attempts import Result
from modelkiln.conversion.engine.profiles import Profiler
from modelkiln.conversion.engine.trtexec import trtexec_line
from modelkiln.conversion.runtime import OnnxRunner
from modelkiln.conversion.sources.interface import Source
from modelkiln.conversion.validate.comparison import Comparer
from modelkiln.conversion.validate.reference import Reference, Trial


def plan_engine(
    source: Source, result: Result, options: Options, built_from: str, seconds: float, report: Report
) -> list[Trial]:
    """Fills in `report.engine`. Returns the trials that it refers to, which go after the validation's."""
    assert options.engine
    verdict, profiler = result.verdict, Profiler(source, result, seconds)
    planned = profiler.plan(options.engine.profiles)
    report.decisions += profiler.decisions
    trials: list[Trial] = []
    numbers = []
    for _, own in planned if verdict.validation.verdict == "passed" else ():
        numbers.append([len(verdict.trials) + len(trials) + number for number in range(len(own))])
        trials += own
    if trials:
        _check_the_model_there(source, result, options, trials, seconds)
    profiles = [profile for profile, _ in planned]
    report.engine = Engine(
        built_from=built_from,
        profiles=profiles,
        trials=numbers,
        rounding_step=source.traits.resolution,
        output_steps=source.traits.output_steps,
        trtexec=trtexec_line(built_from, profiles, options.engine),
    )
    return trials


def _check_the_model_there(
    source: Source, result: Result, options: Options, trials: list[Trial], seconds: float
) -> None:
    verdict = result.verdict
    runner, reference = (
        OnnxRunner(verdict.finished.path, seconds),
        Reference(source, result.shapes, verdict.candidate.layouts),
    )
    comparer = Comparer(
        runner, verdict.candidate, verdict.finished, reference, source.traits, options.validation, seconds
    )
    if mismatch := comparer.run(trials).mismatch:
        message = (
            f"The ONNX model does not match the original on {mismatch.trial.description}: "
            f"{mismatch.tensor} {mismatch.description}."
        )
        hint = "Give `tensorrt.profiles` a narrower range, and report the fault with job.log."
        raise ModelkilnError("validation_failed", message, hint, tensor=mismatch.tensor)
