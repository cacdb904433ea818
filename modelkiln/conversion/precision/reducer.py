"""Make the reduced model, and hold it to the original."""

import contextlib
from pathlib import Path

import onnx
import onnx_ir as ir

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.options import Options, Precision, ValidationOptions
from modelkiln.contract.report import OutputCheck, Reduction, Validation
from modelkiln.contract.steps import reduced_model
from modelkiln.conversion.build.builder import Result
from modelkiln.conversion.check.accuracy import check_outputs, validation_from
from modelkiln.conversion.check.approximation import approximated_outputs
from modelkiln.conversion.check.reference import Trial
from modelkiln.conversion.check.trials.samples import Samples
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.operators import LAYERS
from modelkiln.conversion.passes import tidy
from modelkiln.conversion.passes.int8 import quantised
from modelkiln.conversion.passes.narrowing import BFLOAT16_OPSET, twin
from modelkiln.conversion.passes.opset import at_opset, opset_of
from modelkiln.conversion.precision.half_precision import halved
from modelkiln.conversion.sources.interface import ExportError, RunError, Tensors

_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_MOST_CALIBRATION_EXAMPLES = 512
# The search stops well inside the tolerance, since a GPU accumulates otherwise than the twin.
_SHARE_TO_AIM_FOR = 0.5


def require_samples(options: Options, has_samples: bool) -> None:
    if options.precision == "int8" and not has_samples:
        message = "int8 is calibrated on real inputs, and the request has no `samples`."
        hint = "Send `samples`, an .npz of a hundred or more inputs as they occur in use; or ask for fp16."
        raise ModelkilnError("invalid_options", message, hint, suggested_options=[{"precision": "fp16"}])


class Reducer:
    def __init__(
        self, result: Result, at_profiles: list[Trial], options: Options, samples: Samples | None, seconds: float
    ) -> None:
        self._at_profiles = at_profiles
        self._approximated = approximated_outputs(result.verdict.finished.model)
        self._shapes = result.shapes
        self._checked = result.verdict.validation
        self._trials = result.verdict.trials if self._checked.verdict == "passed" else []
        self._options, self._samples, self._seconds = options, samples, seconds
        self.warnings: list[str] = []

    def reduce(self, model: ir.Model) -> tuple[ir.Model, Path, Reduction]:
        """`model` is the result, with no float64 left in it. For fp32 it is only checked."""
        precision = self._options.precision
        reduction = Reduction(
            precision=precision, artifact=reduced_model(precision), validation=Validation(verdict="not_run")
        )
        if precision == "int8":
            assert self._samples
            if self._trials:  # Generated inputs lie outside the calibrated ranges.
                self._trials = [trial for trial in self._trials if trial.is_from_samples]
            shapes = self._shapes
            samples = self._samples.as_rows(shapes.shapes, shapes.batched)
            reduction.calibration_examples = min(samples.count(shapes.shapes), _MOST_CALIBRATION_EXAMPLES)
            starts = range(0, reduction.calibration_examples, shapes.new_batch or 1)
            model = quantised(model, (samples.feed(shapes.shapes, starts.step, start) for start in starts))
        elif precision != "fp32":
            if precision == "bf16" and not self._options.opset:
                with contextlib.suppress(ExportError):  # Fewer of its nodes can then be reduced.
                    model = at_opset(model, max(opset_of(model), BFLOAT16_OPSET))
            feeds = [trial.feed for trial in (*self._trials, *self._at_profiles)]
            model, reduction.kept_in_fp32 = halved(model, _TYPES[precision], feeds, self._worst_feed, self._seconds)
            self._warn_if_little_is_reduced(model, _TYPES[precision])
        tidy.lower_ir_version(model)
        path = onnx_files.save_for_delivery(model, reduction.artifact)
        reduction.validation = self._validation(path)
        return model, path, reduction

    def _warn_if_little_is_reduced(self, model: ir.Model, dtype: ir.DataType) -> None:
        layers = [node for node in model.graph.all_nodes() if node.op_type in LAYERS]
        if 2 * (wide := sum(node.outputs[0].dtype != dtype for node in layers)) > len(layers):
            advice = "" if self._samples else " Real `samples` may show that fewer have to."
            self.warnings.append(
                f"{wide} of the {len(layers)} layers stay in float32, so the gain will be small.{advice}"
            )

    def _results(self, model: ir.Model, trials: list[Trial]) -> list[Tensors]:
        runner = OnnxRunner(onnx_files.save_draft(model), self._seconds, literal=True)
        return [runner.run(trial.feed, list(trial.expected)) for trial in trials]

    def _worst_feed(self, rounding: ir.Model) -> Tensors | None:
        """The feed to trace the error on, or None if the twin is close enough on every trial.

        The profiles' trials are large, so they are run last, and an error is never traced on one of them.
        """
        try:
            actual = self._results(rounding, self._trials)
            if self._is_close(self._trials, actual) and (
                not self._at_profiles or self._is_close(self._at_profiles, self._results(rounding, self._at_profiles))
            ):
                return None
        except RunError:
            return self._trials[0].feed
        pairs = zip(self._trials, actual, strict=True)
        return max(pairs, key=lambda pair: self._share_used([pair[0]], [pair[1]], ValidationOptions()))[0].feed

    def _is_close(self, trials: list[Trial], actual: list[Tensors]) -> bool:
        # A tolerance of the caller's that is tighter than ours is to be failed, not met by reducing nothing.
        tolerances = (ValidationOptions(), self._options.validation)
        return any(self._share_used(trials, actual, each) <= _SHARE_TO_AIM_FOR for each in tolerances)

    def _share_used(self, trials: list[Trial], actual: list[Tensors], validation: ValidationOptions) -> float:
        checks = self._checks(trials, actual, validation)
        return max(1e9 if check.tolerance_used is None else check.tolerance_used for check in checks)

    def _checks(self, trials: list[Trial], actual: list[Tensors], validation: ValidationOptions) -> list[OutputCheck]:
        expected = [trial.expected for trial in trials]
        return check_outputs(expected, actual, self._options.precision, validation, self._approximated)

    def _validation(self, path: Path) -> Validation:
        if not self._trials:
            return Validation(verdict="not_run", reason=self._checked.reason)
        trials = [*self._trials, *self._at_profiles]
        try:
            onnx.checker.check_model(path, full_check=True)
            actual = self._results(twin(onnx_files.load(path)), trials)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RunError) as error:
            return Validation(verdict="failed", reason=f"It does not run: {gist(error)}")
        checks = self._checks(trials, actual, self._options.validation)
        return validation_from(checks, self._checked.model_copy(update={"trials": len(actual), "inner_tensors": []}))


def failure_of(reduction: Reduction) -> ModelkilnError | None:
    if reduction.validation.verdict != "failed":
        return None
    hints: dict[Precision, str] = {
        "int8": "Send more `samples`, or ask for fp16.",
        "fp32": "Build no engine: the model needs float64.",
    }
    return ModelkilnError(
        "validation_failed",
        f"{reduction.artifact} is too far from the original. {reduction.validation.reason}",
        f"model.onnx is right. {hints.get(reduction.precision, 'Leave `precision` out.')} "
        "If this error is acceptable, allow it with `validation.atol`.",
    )
