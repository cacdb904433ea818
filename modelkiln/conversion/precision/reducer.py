"""Make the reduced model, and hold it to the original."""

import contextlib
import math
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from modelkiln.contract.errors import gist
from modelkiln.contract.options import Options, ValidationOptions
from modelkiln.contract.report import KeptNode, Reduction, Validation
from modelkiln.contract.steps import reduced_model
from modelkiln.conversion.build.validated_model import ValidatedModel
from modelkiln.conversion.check.comparison import check
from modelkiln.conversion.check.edge_check import check_edges
from modelkiln.conversion.check.results import CallInTrial, Comparison
from modelkiln.conversion.check.tolerance import LOSS_LIMITS, Tolerance
from modelkiln.conversion.check.trials.free_sizes import sizes_tried
from modelkiln.conversion.check.trials.samples import Samples
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.errors import ExportError, RunError
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.operators import LAYERS
from modelkiln.conversion.core.runner import Runner
from modelkiln.conversion.core.state_loop import StateLoop
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.core.trial import Trial, calls_of
from modelkiln.conversion.passes import ChangeOpsetPass, LowerIrVersionPass, SinglePrecisionPass
from modelkiln.conversion.passes.narrowing import BFLOAT16_OPSET
from modelkiln.conversion.passes.opset import opset_of
from modelkiln.conversion.precision.cpu_figures import figures_beside
from modelkiln.conversion.precision.cpu_fusions import fused_operators, with_fusions
from modelkiln.conversion.precision.full_model import FullModel
from modelkiln.conversion.precision.half_precision import in_half_precision, twin_runner
from modelkiln.conversion.precision.int8_search import Int8Search
from modelkiln.conversion.precision.offsets import nodes_with_offsets
from modelkiln.conversion.precision.sample_split import LEAST_TO_SPLIT, Calls, SampleSplit, split_samples
from modelkiln.conversion.precision.small_examples import about_small_examples

_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_LEAST_SAMPLES_FOR_A_SPREAD = 4
# The search stops well inside the tolerance, since a GPU accumulates otherwise than the twin.
_SHARE_TO_AIM_FOR = 0.5
_MOST_SPARED = 0.5  # Of the weights. More gets a warning.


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
        delivered: Path,
    ) -> None:
        self._file, self._delivered = result.file.model, delivered
        self._as_exported = result.candidate.literal
        differing = set(map(id, result.differing_trials))
        self._edges = [trial for trial in result.edges.trials if id(trial) not in differing]
        self._shapes, self._checked = result.shapes, result.validation
        self._full = FullModel(result.file.model, result.shapes, result.pins, seconds)
        self._trials, self._at_profiles = result.trials if result.has_passed else [], at_profiles
        self._tolerance = replace(tolerance, loss=LOSS_LIMITS[options.precision])
        self._options, self._samples, self._seconds = options, samples, seconds
        self._sample_count = samples.count(result.shapes.shapes) if samples else 0
        self.warnings: list[str] = []

    def reduce(self, model: ir.Model) -> tuple[ir.Model, Path, Reduction]:
        """The reduced model, its file and its report. In fp32 it is fused for a CPU, or loses float64 for TensorRT."""
        precision, target = self._options.precision, "cpu" if self._options.is_for_a_cpu else "tensorrt"
        model = model.clone() if self._options.is_for_a_cpu else SinglePrecisionPass()(model).model
        reduction = Reduction(
            precision=precision,
            artifact=reduced_model(precision),
            target=target,
            validation=Validation(verdict="not_run"),
        )
        full = model
        if precision == "int8":
            model = self._quantised(model, reduction)
        elif precision != "fp32":
            model, reduction.kept_in_fp32 = self._narrowed(model, _TYPES[precision])
        elif self._options.is_for_a_cpu:
            model = with_fusions(model, self._as_exported, self._fault_of)
        reduction.fused = fused_operators(model) if self._options.is_for_a_cpu else {}
        LowerIrVersionPass()(model)
        path = onnx_files.save_for_delivery(model, reduction.artifact)
        # A model with nothing to fuse keeps its verdict, which may rest on causes that only the original can show.
        is_unchanged = model is full and self._options.is_for_a_cpu
        reduction.validation = self._checked.model_copy() if is_unchanged else self._validation(path)
        if reduction.validation.verdict == "passed":
            feed = self._full.graph_feed_at(CallInTrial(self._trials[0], 0))
            reduction.figures = figures_beside((self._file, self._delivered), (model, path), feed)
        return model, path, reduction

    def _quantised(self, model: ir.Model, reduction: Reduction) -> ir.Model:
        """The int8 model. Where there are samples, those that judge it have no say in how it is made."""
        tuning, sequences = self._trials, list[Calls](trial.feeds for trial in self._trials)
        if self._samples:
            split = self._split_samples()
            reduction.calibration_examples, sequences = split.calibration_examples, split.calibration
            tuning = self._trials_on(split.tuning, "samples that calibrated it")
            self._judge_on(split.held_out)

        def measure(quantised: ir.Model) -> tuple[float, Tensors | None]:
            with contextlib.suppress(RunError):  # The validation reports that.
                if tuning:
                    comparison = check(None, self._twin(quantised), tuning, self._tolerance)
                    return comparison.tolerance_used, self._full.graph_feed_at(comparison.worst_place)
            return math.inf, None

        search = Int8Search(model, lambda: self._full.graph_feeds(sequences), measure, self._options, self._seconds)
        model = search.run(reduction)
        if search.is_cut_short:
            self.warnings.append(
                "The search for a more accurate int8 model ran out of time. "
                "Raise MODELKILN_TRIAL_SECONDS to give it longer."
            )
        if (share := reduction.share_kept_in_fp32 or 0) > _MOST_SPARED:
            self.warnings.append(f"{share:.0%} of the layers' weights stay in float32, so the gain will be small.")
        return model

    def _judge_on(self, held_out: list[Calls]) -> None:
        if trials := self._trials_on(held_out, "samples that were held out from calibration"):
            self._trials = trials
        elif self._trials:
            # Generated inputs lie outside the calibrated ranges.
            self._trials = [trial for trial in self._trials if trial.is_from_samples]
            if self._options.quantization == "static":
                self.warnings.append(
                    "int8 was checked on the samples that calibrated it, since there are too few to hold any out, "
                    f"so its error in use may be larger. Send at least {LEAST_TO_SPLIT} `samples`, and preferably a "
                    "few hundred."
                )

    def _fault_of(self, fused: ir.Model) -> str | None:
        """Why a fused model is not valid, or differs on a trial or an edge trial that the full one agreed on."""
        if not self._trials:
            return "There are no trials to check it on."
        try:
            draft = onnx_files.save_draft(fused)
            onnx.checker.check_model(draft, full_check=True)
            runner = self._twin(fused)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RunError) as error:
            return gist(error)
        exact = replace(self._tolerance, loss=None)
        if mismatch := check(None, runner, self._trials, exact).mismatch:
            return str(mismatch)
        return next(map(str, check_edges(None, runner, self._edges, self._trials, exact, math.inf).differences), None)

    def _narrowed(self, model: ir.Model, dtype: ir.DataType) -> tuple[ir.Model, list[KeptNode]]:
        """The fp16 or bf16 model, and the nodes that stay in float32."""
        if dtype == ir.DataType.BFLOAT16 and not self._options.opset:
            with contextlib.suppress(ExportError):  # Fewer of its nodes can then be reduced.
                model = ChangeOpsetPass(max(opset_of(model), BFLOAT16_OPSET))(model).model
        if self._sample_count > sum(
            call.batch or 1 for call in calls_of(trial for trial in self._trials if trial.is_from_samples)
        ):
            # The full model's trials took the first samples, which may all be of one class or one hour.
            drawn = self._trials_on(self._split_samples().held_out, "a draw from all of your samples")
            self._trials = [*self._trials, *drawn]
        spared = nodes_with_offsets(model) if self._sample_count < _LEAST_SAMPLES_FOR_A_SPREAD else set()
        trials = [*self._trials, *self._at_profiles]
        feeds = self._full.graph_feeds(trial.feeds for trial in trials) if trials else None
        model, kept = in_half_precision(model, dtype, feeds, self._worst_feed, self._seconds, spared)
        self._warn_if_little_is_reduced(model, dtype)
        return model, kept

    def _split_samples(self) -> SampleSplit:
        assert self._samples
        return split_samples(self._samples, self._shapes, max(self._checked.batch_sizes, default=1))

    def _trials_on(self, sequences: list[Calls], description: str) -> list[Trial]:
        """Further trials, in which the full model stands for the original. There are none unless it has passed."""
        return self._full.trials(sequences, list(self._trials[0].first.expected), description) if self._trials else []

    def _twin(self, model: ir.Model) -> StateLoop:
        """A runner that rounds as the reduced model does, and is fed back its own state. Raises `RunError`."""
        if self._options.is_for_a_cpu:  # Its very kernels can run here.
            return StateLoop(OnnxRunner(onnx_files.save_draft(model), self._seconds).run, self._shapes)
        return StateLoop(twin_runner(model, self._seconds).run, self._shapes)

    def _check(self, runner: Runner, trials: list[Trial], tolerance: Tolerance) -> Comparison:
        """The worse of the check on all trials and that on the samples alone.

        Generated inputs may spread an output far wider than real ones do, and so hide an error that matters in use.
        """
        whole = check(None, runner, trials, tolerance)
        real = [trial for trial in trials if trial.is_from_samples]
        if len(real) in (0, len(trials)) or self._sample_count < _LEAST_SAMPLES_FOR_A_SPREAD:
            return whole
        on_samples = replace(check(None, runner, real, tolerance), weak_outputs=whole.weak_outputs)
        return max(whole, on_samples, key=lambda comparison: comparison.tolerance_used)

    def _warn_if_little_is_reduced(self, model: ir.Model, dtype: ir.DataType) -> None:
        layers = [node for node in model.graph.all_nodes() if node.op_type in LAYERS]
        if 2 * (wide := sum(node.outputs[0].dtype != dtype for node in layers)) > len(layers):
            advice = "" if self._samples else " With real `samples`, more layers can often be reduced."
            self.warnings.append(
                f"{wide} of the {len(layers)} layers stay in float32, so the gain will be small.{advice}"
            )

    def _worst_feed(self, narrowed: ir.Model) -> Tensors | None:
        """The feed to trace the error on, or None if the model is close enough on every trial.

        The profiles' trials are large, so they are run last, and an error is never traced on one of them.
        """
        try:
            runner = self._twin(narrowed)
        except RunError:
            return self._full.graph_feed_at(CallInTrial(self._trials[0], 0))
        ours = replace(self._tolerance, options=ValidationOptions())

        def is_close(trials: list[Trial], by_ours: Comparison) -> bool:
            # A tolerance of the caller's that is tighter than ours is to be failed, not met by reducing nothing.
            if by_ours.tolerance_used <= _SHARE_TO_AIM_FOR or ours == self._tolerance:
                return by_ours.tolerance_used <= _SHARE_TO_AIM_FOR
            return self._check(runner, trials, self._tolerance).tolerance_used <= _SHARE_TO_AIM_FOR

        usual, large = self._check(runner, self._trials, ours), self._at_profiles
        if is_close(self._trials, usual) and (not large or is_close(large, self._check(runner, large, ours))):
            return None
        # One example shows too little of a tensor's spread to tell where the error grows.
        far = [each for each in usual.output_results if each.difference.tolerance_used > _SHARE_TO_AIM_FOR]
        in_batches = [each for each in far if (each.place.call.batch or 1) > 1]
        return self._full.graph_feed_at(replace(usual, output_results=in_batches or usual.output_results).worst_place)

    def _validation(self, path: Path) -> Validation:
        if not self._trials:
            return Validation(verdict="not_run", reason=self._checked.reason)
        try:
            onnx.checker.check_model(path, full_check=True)
            runner = self._twin(onnx_files.load(path))
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RunError) as error:
            return Validation(verdict="failed", reason=f"It does not run: {gist(error)}")
        trials = [*self._trials, *self._at_profiles]
        comparison = self._check(runner, trials, self._tolerance)
        validation = Validation(
            verdict="not_run",
            inputs=self._checked.inputs,
            trials=len(trials),
            batch_sizes=sorted({call.batch for call in calls_of(trials) if call.batch}) or self._checked.batch_sizes,
            sizes=sizes_tried(self._shapes, trials),
            reference_changes=self._checked.reference_changes,
        )
        comparison.write_into(validation)
        self.warnings += comparison.warnings(path.name)
        if validation.verdict == "passed":
            real = [trial for trial in trials if trial.is_from_samples]
            self.warnings += about_small_examples(runner, real, path.name)
        return validation
