"""Validate one candidate: make its trials, check its form, and have it compared with the original."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import onnx
import onnx_ir as ir

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.options import ValidationOptions
from modelkiln.contract.report import Validation
from modelkiln.conversion.build.candidate import Candidate
from modelkiln.conversion.build.candidate_runner import CandidateRunner
from modelkiln.conversion.build.validated_model import ValidatedModel
from modelkiln.conversion.check.approximation import approximated_outputs
from modelkiln.conversion.check.comparison import check
from modelkiln.conversion.check.edge_check import check_edges
from modelkiln.conversion.check.loss_budget import LossLimits
from modelkiln.conversion.check.randomness import find_pins, pins_warning, unrepeatable_output
from modelkiln.conversion.check.reference import NotRowByRow, Reference, ResultCache
from modelkiln.conversion.check.state_coverage import coverage_warnings
from modelkiln.conversion.check.tolerance import Tolerance
from modelkiln.conversion.check.trials.edges import EdgeTrials
from modelkiln.conversion.check.trials.free_sizes import cropped_trial, refuse_resizing, size_warnings, sizes_tried
from modelkiln.conversion.check.trials.generation import (
    NothingRuns,
    TrialGenerator,
    batch_sizes,
    trial_from_example,
    trials_from_samples,
)
from modelkiln.conversion.check.trials.input_usage import Usage
from modelkiln.conversion.check.trials.long_sequence import long_sequence, mixed_sizes
from modelkiln.conversion.check.trials.prepared import prepared_trials
from modelkiln.conversion.check.trials.samples import Samples
from modelkiln.conversion.check.upload import compare_with_upload
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.original import Original
from modelkiln.conversion.core.scratch import LARGE_WEIGHTS, release_unused
from modelkiln.conversion.core.trial import Trial, calls_of

_EDGE_RUNS = 3  # All edge trials together may take as long as this many runs may.


def tolerance_for(original: Original, model: ir.Model, options: ValidationOptions) -> Tolerance:
    """The tolerance for an ONNX model of this original, at full precision."""
    return Tolerance(options, original.rounding, approximated_outputs(model))


@dataclass(frozen=True)
class Validator:
    """The judge of all candidates for one original. It keeps the original's results from one to the next."""

    original: Original
    options: ValidationOptions
    samples: Samples | None
    seconds: float
    cache: ResultCache = field(default_factory=dict)
    tries_edges: bool = True
    # Edge trials on which an earlier candidate differed. One that differs on them too is spared the others.
    suspects: Sequence[Trial] = ()
    loss: LossLimits | None = None  # Set for a candidate that has come with a reduced precision.

    @contextlib.contextmanager
    def running_ahead(self, shapes: InputShapes) -> Iterator[None]:
        """Meanwhile, run the original on the trials that it will most likely get. The export leaves a core free."""
        is_predictable = not self.samples and all(spec.dtype == "float32" for spec in self.original.signature.inputs)

        def run() -> None:
            reference, plain = Reference(self.original, shapes, {}, self.cache), defaultdict[str, Usage](Usage)
            with contextlib.suppress(NothingRuns, RunError):
                unrepeatable_output(reference, TrialGenerator(reference, plain).make(batch_sizes(shapes))[1:2])

        with ThreadPoolExecutor(1) as thread:
            if is_predictable and self.original.may_run_during_export and not self.cache:
                thread.submit(run)
            yield

    def validate(self, candidate: Candidate, shapes: InputShapes) -> ValidatedModel:
        batches = batch_sizes(shapes)
        if shapes.new_batch is None:
            return self.validate_at(candidate, shapes, shapes.batch_symbol, batches)
        # At one fixed size, a model that mixes rows could agree with the original by luck.
        free = self.validate_at(candidate, replace(shapes, new_batch=None), shapes.batch_symbol, batches)
        if free.has_failed:
            return free
        free.runner = None
        fixed = self.validate_at(candidate, shapes, shapes.new_batch, [shapes.new_batch] * len(batches))
        free.edges.write_into(fixed.validation)
        return replace(fixed, optimisation=free.optimisation, edges=free.edges)

    def prove_original(self, result: ValidatedModel) -> None:
        """Fail a model that has passed, if the original that it matches is not what the untouched upload computes."""
        reference = Reference(self.original, result.shapes, result.candidate.layouts, self.cache, result.pins)
        tolerance = tolerance_for(self.original, result.file.model, self.options)
        upload = compare_with_upload(reference, result.trials, tolerance)
        result.validation.upload_ran = upload.has_run
        result.validation.explained += filter(None, [upload.explanation])
        result.warnings += filter(None, [upload.warning])
        if upload.fault:
            result.fail(upload.fault)

    def validate_at(
        self, candidate: Candidate, shapes: InputShapes, batch: int | str, batches: Sequence[int]
    ) -> ValidatedModel:
        """Validate with the batch declared as `batch`, on trials of these batch sizes."""
        reference = Reference(self.original, shapes, candidate.layouts, self.cache)

        def unchecked(reason: str | None, trials: list[Trial]) -> ValidatedModel:
            file = candidate.save(batch, trials)
            return ValidatedModel(candidate, shapes, file, Validation(verdict="not_run", reason=reason), trials)

        if self.original.why_it_cannot_run:
            return unchecked(self.original.why_it_cannot_run, [])
        try:
            trials = self._trials(reference, candidate.usages, batches)
            randomness = _why_not_comparable(reference, trials)
            if randomness and (pins := find_pins(reference, trials)):
                reference.pins = pins
                pinned = self._trials(reference, candidate.usages, batches)
                if not unrepeatable_output(reference, pinned):
                    trials, randomness = pinned, None
        except NotRowByRow as error:
            return unchecked(None, []).fail(str(error))
        except NothingRuns as error:
            refuse_resizing(self.original.signature, shapes, f"the original refuses such inputs ({error})")
            reason = f"The original model ran on none of the generated inputs: {error}"
            return replace(unchecked(reason, []), needs_samples=True)

        if candidate.weight_bytes >= LARGE_WEIGHTS and self.tries_edges and not (randomness or shapes.new_batch):
            # Afterwards, its file and its session would come on top of the result's.
            candidate.time_unoptimised(reference.at_own_batch(trials[0]).first.feed, self.seconds)
            release_unused(candidate.weight_bytes)
        result = unchecked(randomness, trials)
        result.pins = () if randomness else reference.pins
        result.validation.inputs = "samples" if self.samples else "generated"
        result.validation.sizes = sizes_tried(shapes, trials)
        if fault := self._load(result):
            return result.fail(fault)
        return result if result.validation.reason else self._compare(result, reference)

    def _trials(self, reference: Reference, usages: dict[str, Usage], batches: Sequence[int]) -> list[Trial]:
        generator, shapes = TrialGenerator(reference, usages), reference.shapes
        prepared = prepared_trials(reference, batches) if self.original.input_facts.prepared else []
        if not self.samples:
            try:
                return prepared or generator.make(batches)
            except NothingRuns:
                if not (example := self.original.input_facts.example) or shapes.saved_sizes:
                    raise
                return [trial_from_example(example, reference)]
        try:
            trials = trials_from_samples(self.samples, reference, batches)
        except NothingRuns as error:
            message = f"The original model refuses the samples: {error}"
            raise ModelkilnError("invalid_options", message, "Send inputs that it runs on, or none.") from error
        trials += [*cropped_trial(trials[0], reference), *prepared]
        if shapes.own_batch and self.samples.count(shapes.shapes) <= shapes.own_batch:
            # Too few examples to show that rows stay apart.
            with contextlib.suppress(NothingRuns):
                trials += generator.make(batches)
        return trials

    def _load(self, result: ValidatedModel) -> str | None:
        """Give the result its runner. Returns what is wrong with its form."""
        try:
            onnx.checker.check_model(result.file.path, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            return f"The ONNX checker refuses the model: {gist(error)}"
        try:
            result.runner = CandidateRunner(result.candidate, result.file.path, self.seconds)
            if result.validation.reason:
                result.runner.run(result.trials[0].first.feed, result.runner.output_names)
                return None
        except RunOutOfMemory:
            raise
        except RunError as error:
            return str(error)
        random = [] if result.pins else result.candidate.random_operators()
        return f"The ONNX model has random operators, and the original has none: {listed(random)}" if random else None

    def _compare(self, result: ValidatedModel, reference: Reference) -> ValidatedModel:
        validation, shapes, trials, runner = result.validation, result.shapes, result.trials, result.runner
        assert runner
        tolerance = replace(tolerance_for(self.original, result.file.model, self.options), loss=self.loss)
        result.comparison = check(reference, runner, trials, tolerance)
        of_state = self._check_state(result, reference, tolerance) if shapes.is_a_stream else []
        comparison = result.comparison
        runner.release_twins()
        comparison.write_into(validation)
        validation.trials, result.warnings = len(trials), [*comparison.warnings(), *of_state]
        validation.batch_sizes = sorted({call.batch for call in calls_of(trials) if call.batch} or _fixed_batch(shapes))
        if validation.reason:
            return result.fail(validation.reason)
        if shapes.state and not validation.longest_sequence:
            return result.fail("The original refuses every second call, so nothing shows that the next state is right")
        if shapes.own_batch and not shapes.new_batch and len(validation.batch_sizes) < 2:
            return result.fail("The original ran on too few examples to show that other batch sizes are right")
        if "constant" in comparison.weak_outputs.values() and (ignored := result.candidate.ignored_inputs()):
            # An export that collapsed to constants agrees with any original that happens to be constant here.
            return result.fail(f"It ignores {listed(ignored)}, and the trials cannot show that this is correct")
        result.warnings += size_warnings(self.original.signature, shapes, validation.sizes, result.file.model)
        result.warnings += [pins_warning(result.pins, self.original.random_operators)] if result.pins else []
        if shapes.new_batch or not self.tries_edges:
            return result
        try:
            self._check_edges(result, tolerance)
        except NotRowByRow as error:
            return result.fail(str(error))
        feed = reference.at_own_batch(trials[0]).first.feed
        result.optimisation = result.candidate.optimisation(result.file, runner, feed, self.seconds)
        return result

    def _check_state(self, result: ValidatedModel, reference: Reference, tolerance: Tolerance) -> list[str]:
        """Add a stream's further trials to its result and its comparison. Returns the warnings about its state."""
        runner, trials = result.runner, result.trials
        assert runner and result.comparison
        if result.comparison.mismatch:
            return []
        long = long_sequence(reference, runner.loop, trials[0], result.candidate.state_limits(), self.seconds)
        trials += (further := [long.trial, *mixed_sizes(reference, trials)])
        result.comparison += check(reference, runner, further, tolerance)
        if result.comparison.mismatch:
            return []
        if not all(_has_the_declared_sizes(result.file.model, trial) for trial in trials):
            result.file = result.candidate.save(result.shapes.new_batch or result.shapes.batch_symbol, trials)
        inner = [each.name for each in result.comparison.intermediate_results]
        sizes = {call.batch for call in calls_of(trials)}
        is_stuck = len(sizes) < 2 and result.shapes.batched and not result.shapes.own_batch
        stuck = [f"The batch is free, but with its state the original runs only at {sizes.pop()}."] if is_stuck else []
        return [
            *stuck,
            *long.warnings(),
            *coverage_warnings(runner.loop, result.shapes.state, trials, inner, tolerance),
        ]

    def _check_edges(self, result: ValidatedModel, tolerance: Tolerance) -> None:
        candidate, shapes, runner = result.candidate, result.shapes, result.runner
        assert runner
        reference = Reference(self.original, shapes, candidate.layouts, pins=result.pins)
        is_costly = candidate.weight_bytes >= LARGE_WEIGHTS
        generated = EdgeTrials(reference, result.trials, candidate.usages, candidate.constants(), is_costly=is_costly)
        for edges in (self.suspects, generated):
            result.edges = check_edges(reference, runner, edges, result.trials, tolerance, _EDGE_RUNS * self.seconds)
            if result.edges.differences:
                break
        runner.release_twins()
        result.edges.omissions += generated.omissions
        result.edges.write_into(result.validation)
        if not all(_has_the_declared_sizes(result.file.model, trial) for trial in result.edges.trials):
            result.file = candidate.save(shapes.batch_symbol, [*result.trials, *result.edges.trials])
            result.runner = CandidateRunner(candidate, result.file.path, self.seconds)


def _has_the_declared_sizes(model: ir.Model, trial: Trial) -> bool:
    return all(
        not isinstance(declared, int) or declared == size
        for value in model.graph.outputs
        for call in trial.calls
        if value.name in call.expected
        for declared, size in zip(value.shape or (), call.expected[str(value.name)].shape, strict=False)
    )


def _why_not_comparable(reference: Reference, trials: list[Trial]) -> str | None:
    if random := reference.original.random_operators:
        return f"The model is random at inference, so two runs cannot be compared: {listed(random)}."
    if name := unrepeatable_output(reference, trials[1:2] or trials):
        return f"The original gives different values for {name} each time it runs on the same input."
    return None


def _fixed_batch(shapes: InputShapes) -> list[int]:
    widest = max(shapes.shapes.values(), key=len, default=[])
    return [size for size in widest[:1] if isinstance(size, int) and len(widest) > 1]
