"""Judge one candidate: make its trials, check its form, and compare it with the original."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.options import ValidationOptions
from modelkiln.contract.report import Optimisation, Validation
from modelkiln.conversion.build.candidate import Candidate, Finished
from modelkiln.conversion.check.comparison import Comparer, Mismatch
from modelkiln.conversion.check.reference import Memory, NotRowByRow, Reference, Trial
from modelkiln.conversion.check.trials import values
from modelkiln.conversion.check.trials.free_sizes import cropped_trial, refuse_resizing, size_warnings, sizes_tried
from modelkiln.conversion.check.trials.generation import NothingRuns, TrialMaker, batch_sizes, trials_from_samples
from modelkiln.conversion.check.trials.input_usage import Usage
from modelkiln.conversion.check.trials.samples import Samples
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.passes.shape_inference import BATCH
from modelkiln.conversion.sources.interface import RunError, RunOutOfMemory, Source, Tensors


@dataclass
class Verdict:
    candidate: Candidate
    finished: Finished
    validation: Validation
    trials: list[Trial] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    mismatch: Mismatch | None = None
    needs_samples: bool = False
    optimisation: Optimisation | None = None
    runner: OnnxRunner | None = None  # It has the finished model, if that runs and was not found wrong.


@dataclass(frozen=True)
class Judge:
    source: Source
    options: ValidationOptions
    samples: Samples | None
    seconds: float
    memory: Memory = field(default_factory=dict)

    @contextlib.contextmanager
    def running_ahead(self, shapes: InputShapes) -> Iterator[None]:
        """Meanwhile, run the original on the trials that it will most likely get. The export leaves a core free."""
        is_predictable = not self.samples and all(spec.dtype == "float32" for spec in self.source.inputs)

        def run() -> None:
            reference, plain = Reference(self.source, shapes, {}, self.memory), defaultdict[str, Usage](Usage)
            with contextlib.suppress(NothingRuns, RunError):
                self._why_not_comparable(
                    reference, TrialMaker(self.source, shapes, plain, reference).make(batch_sizes(shapes))
                )

        with ThreadPoolExecutor(1) as thread:
            if is_predictable and self.source.traits.runs_beside_its_export and not self.memory:
                thread.submit(run)
            yield

    def judge(self, candidate: Candidate, shapes: InputShapes) -> Verdict:
        batches = batch_sizes(shapes)
        if shapes.new_batch is None:
            return self._at(candidate, shapes, shapes.batch_symbol, batches)
        # At one fixed size, a model that mixes rows could agree with the original by luck.
        proof = self._at(candidate, replace(shapes, new_batch=None), shapes.batch_symbol, batches)
        if proof.validation.verdict == "failed":
            return proof
        proof.runner = None
        fixed = self._at(candidate, shapes, shapes.new_batch, [shapes.new_batch] * len(batches))
        return replace(fixed, optimisation=proof.optimisation)

    def many_examples(self, verdict: Verdict, shapes: InputShapes) -> Tensors:
        """A feed with more examples than the original's own batch, and at least three."""
        enough = max(shapes.own_batch or 0, 2) + 1
        if feeds := [trial.whole_feed for trial in verdict.trials if (trial.batch or 0) >= enough]:
            return feeds[0]
        sizes = shapes.free_sizes | {BATCH: enough}
        wanted = {
            name: [sizes[at] if isinstance(at, str) else at for at in shape] for name, shape in shapes.shapes.items()
        }
        return values.generate(self.source.inputs, wanted, verdict.candidate.usages(), values.UNIT, seed=0)

    def _at(self, candidate: Candidate, shapes: InputShapes, batch: int | str, batches: Sequence[int]) -> Verdict:
        reference = Reference(self.source, shapes, candidate.layouts, self.memory)
        validation = Validation(verdict="not_run", reference_changes=self.source.traits.reference_changes)
        if reason := self.source.traits.cannot_run:
            validation.reason = reason
            return Verdict(candidate, candidate.finished(shapes.with_batch(batch), []), validation)
        try:
            trials = self._trials(candidate, shapes, reference, batches)
        except (NothingRuns, NotRowByRow) as error:
            verdict = Verdict(candidate, candidate.finished(shapes.with_batch(batch), []), validation)
            if isinstance(error, NotRowByRow):
                return _failed(verdict, str(error))
            refuse_resizing(self.source, shapes, f"the original refuses such inputs ({error})")
            validation.reason = f"The original model ran on none of the generated inputs: {error}"
            verdict.needs_samples = True
            return verdict

        verdict = Verdict(candidate, candidate.finished(shapes.with_batch(batch), trials), validation, trials)
        validation.inputs = "samples" if self.samples else "generated"
        validation.sizes = sizes_tried(shapes, trials)
        try:
            onnx.checker.check_model(verdict.finished.path, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            return _failed(verdict, f"The ONNX checker refuses it: {gist(error)}")
        try:
            runner = verdict.runner = OnnxRunner(verdict.finished.path, self.seconds)
            validation.reason = self._why_not_comparable(reference, trials)
            if validation.reason:
                runner.run(trials[0].feed, list(trials[0].expected))
                return verdict
        except RunOutOfMemory:
            raise
        except RunError as error:
            return _failed(verdict, str(error))
        if random := candidate.random_operators():
            return _failed(verdict, f"It is random, unlike the original: {listed(random)}")
        comparer = Comparer(
            runner, candidate, verdict.finished, reference, self.source.traits, self.options, self.seconds
        )
        verdict = self._compared(verdict, comparer, shapes)
        if validation.verdict != "passed":
            return verdict
        if verdict.warnings and (ignored := candidate.ignored_inputs()):
            # An export that collapsed to constants agrees with any original that happens to be constant here.
            return _failed(verdict, f"It ignores {listed(ignored)}, and the trials cannot show that it may")
        verdict.warnings += size_warnings(self.source, shapes, validation.sizes, verdict.finished.model)
        if not shapes.new_batch:
            feed = shapes.take(trials[0].whole_feed, range(shapes.own_batch)) if shapes.own_batch else trials[0].feed
            verdict.optimisation = candidate.optimisation(verdict.finished, runner, feed, self.seconds)
        return verdict

    def _trials(
        self, candidate: Candidate, shapes: InputShapes, reference: Reference, batches: Sequence[int]
    ) -> list[Trial]:
        maker = TrialMaker(self.source, shapes, candidate.usages(), reference)
        if not self.samples:
            return maker.make(batches)
        try:
            trials = trials_from_samples(self.samples, shapes, reference, batches)
        except NothingRuns as error:
            message = f"The original model refuses the samples: {error}"
            raise ModelkilnError("invalid_options", message, "Send inputs that it runs on, or none.") from error
        trials += cropped_trial(trials[0], shapes, reference)
        if shapes.own_batch and self.samples.count(shapes.shapes) <= shapes.own_batch:
            # Too few examples to show that rows stay apart.
            with contextlib.suppress(NothingRuns):
                trials += maker.make(batches)
        return trials

    def _why_not_comparable(self, reference: Reference, trials: list[Trial]) -> str | None:
        if random := self.source.traits.random_operators:
            return f"The model is random at inference, so two runs cannot be compared: {listed(random)}."
        trial = trials[min(1, len(trials) - 1)]
        for name, again in reference.again(trial, trial.whole_feed).items():
            if not np.array_equal(again, trial.expected[name], equal_nan=again.dtype.kind in "fc"):
                return f"The original gives another {name} each time it runs on the same input."
        return None

    def _compared(self, verdict: Verdict, comparer: Comparer, shapes: InputShapes) -> Verdict:
        comparison = comparer.run(verdict.trials)
        validation = verdict.validation
        validation.trials = len(verdict.trials)
        validation.batch_sizes = sorted(
            {trial.batch for trial in verdict.trials if trial.batch} or _fixed_batch(shapes)
        )
        validation.outputs, validation.inner_tensors = comparison.outputs, comparison.inner_tensors
        verdict.warnings, verdict.mismatch = comparison.warnings, comparison.mismatch
        if mismatch := comparison.mismatch:
            sizes = listed(f"{name} {list(array.shape)}" for name, array in mismatch.trial.feed.items())
            return _failed(
                verdict, f"{mismatch.tensor} {mismatch.description}, on {mismatch.trial.description} ({sizes})"
            )
        if shapes.own_batch and not shapes.new_batch and len(validation.batch_sizes) < 2:
            return _failed(verdict, "The original ran on too few examples to show that other batch sizes are right")
        validation.verdict = "passed"
        return verdict


def _fixed_batch(shapes: InputShapes) -> list[int]:
    widest = max(shapes.shapes.values(), key=len, default=[])
    return [size for size in widest[:1] if isinstance(size, int) and len(widest) > 1]


def _failed(verdict: Verdict, reason: str) -> Verdict:
    verdict.validation.verdict, verdict.validation.reason = "failed", f"{reason.rstrip('.')}."
    verdict.runner = None  # The next attempt needs its memory.
    return verdict
