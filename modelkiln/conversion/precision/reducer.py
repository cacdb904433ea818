"""Make the reduced model, and hold it to the original."""

import contextlib
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.options import Options, Precision, ValidationOptions
from modelkiln.contract.report import Reduction, Validation
from modelkiln.contract.steps import reduced_model
from modelkiln.conversion.build.validation import ValidatedModel
from modelkiln.conversion.check.comparison import check
from modelkiln.conversion.check.results import Comparison
from modelkiln.conversion.check.tolerance import LOSS_LIMITS, Tolerance
from modelkiln.conversion.check.trials.samples import Samples
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.errors import ExportError, RunError
from modelkiln.conversion.core.operators import LAYERS
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.core.trial import Trial, calls_of
from modelkiln.conversion.passes import ChangeOpsetPass, LowerIrVersionPass, QuantisePass, SinglePrecisionPass
from modelkiln.conversion.passes.narrowing import BFLOAT16_OPSET
from modelkiln.conversion.passes.opset import opset_of
from modelkiln.conversion.precision.half_precision import in_half_precision, twin_runner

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
    """A maker of one reduced copy of a validated model, which it checks on that model's trials."""

    def __init__(
        self,
        result: ValidatedModel,
        at_profiles: list[Trial],
        tolerance: Tolerance,
        options: Options,
        samples: Samples | None,
        seconds: float,
    ) -> None:
        self._shapes, self._checked = result.shapes, result.validation
        self._trials, self._at_profiles = result.trials if result.has_passed else [], at_profiles
        self._tolerance = replace(tolerance, loss=LOSS_LIMITS[options.precision])
        self._options, self._samples, self._seconds = options, samples, seconds
        self.warnings: list[str] = []

    def reduce(self, model: ir.Model) -> tuple[ir.Model, Path, Reduction]:
        """The reduced model, its file and its report. For fp32, only float64 is reduced."""
        precision, model = self._options.precision, SinglePrecisionPass()(model).model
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
            model = QuantisePass(samples.feed(shapes.shapes, starts.step, start) for start in starts)(model).model
        elif precision != "fp32":
            if precision == "bf16" and not self._options.opset:
                with contextlib.suppress(ExportError):  # Fewer of its nodes can then be reduced.
                    model = ChangeOpsetPass(max(opset_of(model), BFLOAT16_OPSET))(model).model
            feeds = [call.feed for call in calls_of([*self._trials, *self._at_profiles])]
            model, reduction.kept_in_fp32 = in_half_precision(
                model, _TYPES[precision], feeds, self._worst_feed, self._seconds
            )
            self._warn_if_little_is_reduced(model, _TYPES[precision])
        LowerIrVersionPass()(model)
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

    def _worst_feed(self, narrowed: ir.Model) -> Tensors | None:
        """The feed to trace the error on, or None if the model is close enough on every trial.

        The profiles' trials are large, so they are run last, and an error is never traced on one of them.
        """
        try:
            runner = twin_runner(narrowed, self._seconds)
        except RunError:
            return self._trials[0].first.feed
        ours = replace(self._tolerance, options=ValidationOptions())

        def is_close(trials: list[Trial], by_ours: Comparison) -> bool:
            # A tolerance of the caller's that is tighter than ours is to be failed, not met by reducing nothing.
            if by_ours.tolerance_used <= _SHARE_TO_AIM_FOR or ours == self._tolerance:
                return by_ours.tolerance_used <= _SHARE_TO_AIM_FOR
            return check(None, runner, trials, self._tolerance).tolerance_used <= _SHARE_TO_AIM_FOR

        usual, large = check(None, runner, self._trials, ours), self._at_profiles
        if is_close(self._trials, usual) and (not large or is_close(large, check(None, runner, large, ours))):
            return None
        return usual.worst_call.feed

    def _validation(self, path: Path) -> Validation:
        if not self._trials:
            return Validation(verdict="not_run", reason=self._checked.reason)
        try:
            onnx.checker.check_model(path, full_check=True)
            runner = twin_runner(onnx_files.load(path), self._seconds)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RunError) as error:
            return Validation(verdict="failed", reason=f"It does not run: {gist(error)}")
        trials = [*self._trials, *self._at_profiles]
        comparison = check(None, runner, trials, self._tolerance)
        validation = self._checked.model_copy(update={"trials": len(trials)})
        comparison.write_into(validation)
        self.warnings += comparison.warnings(path.name)
        return validation


def reduction_failure(reduction: Reduction) -> ModelkilnError | None:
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
