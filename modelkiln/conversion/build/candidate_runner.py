"""Run a candidate, and the twins of it that the check may ask for."""

import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from modelkiln.conversion.build.candidate import Candidate
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.state_loop import StateLoop
from modelkiln.conversion.core.tensors import Tensors, probe_name


class CandidateRunner(OnnxRunner):
    """A runner for a file of a candidate, which feeds its state back.

    Intermediate tensors that the file lacks come from the copy that exposes them.
    """

    def __init__(self, candidate: Candidate, path: Path, seconds: float) -> None:
        super().__init__(path, seconds)
        self._candidate, self._outputs = candidate, set(self.output_names)
        self._prober: OnnxRunner | None = None
        self._noisy: StateLoop | None = None
        self._literal: StateLoop | None = None
        # The loop must not keep this runner alive, or its session would hold the weights until a garbage collection.
        self.loop = StateLoop(partial(CandidateRunner._run_graph, weakref.proxy(self)), candidate.shapes)

    def reset(self) -> None:
        self.loop.reset()

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        return self.loop.run(feed, names)

    def _run_graph(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        fetched = [name if name in self._outputs else probe_name(name) for name in names]
        if self._outputs.issuperset(fetched):
            results = super().run(feed, fetched)
        else:
            self._prober = self._prober or OnnxRunner(self._candidate.with_probes(), self._seconds)
            results = self._prober.run(feed, fetched)
        return dict(zip(names, results.values(), strict=True))

    def with_rounding_noise(self) -> StateLoop:
        self._noisy = self._noisy or self._twin(self._candidate.with_rounding_noise())
        return self._noisy

    def unoptimised(self) -> StateLoop:
        self._literal = self._literal or self._twin(onnx_files.save_draft(self._candidate.literal))
        return self._literal

    def _twin(self, path: Path) -> StateLoop:
        return StateLoop(OnnxRunner(path, self._seconds, literal=True).run, self._candidate.shapes)

    def follows_a_decision(self, output: str) -> bool:
        return output in self._candidate.decided_outputs

    def release_twins(self) -> None:
        """Free the further sessions' copies of the weights, until they are needed again."""
        self._prober = self._noisy = self._literal = None
