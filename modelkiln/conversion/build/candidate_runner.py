"""Run a candidate, and the twins of it that the check may ask for."""

from collections.abc import Sequence
from pathlib import Path

from modelkiln.conversion.build.candidate import Candidate
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.tensors import Tensors, probe_name


class CandidateRunner(OnnxRunner):
    """A runner for a file of a candidate. Intermediate tensors that it lacks come from the copy that exposes them."""

    def __init__(self, candidate: Candidate, path: Path, seconds: float) -> None:
        super().__init__(path, seconds)
        self._candidate, self._outputs = candidate, set(self.output_names)
        self._prober: OnnxRunner | None = None
        self._noisy: OnnxRunner | None = None
        self._literal: OnnxRunner | None = None

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        fetched = [name if name in self._outputs else probe_name(name) for name in names]
        if self._outputs.issuperset(fetched):
            results = super().run(feed, fetched)
        else:
            self._prober = self._prober or OnnxRunner(self._candidate.with_probes, self._seconds)
            results = self._prober.run(feed, fetched)
        return dict(zip(names, results.values(), strict=True))

    def with_rounding_noise(self) -> OnnxRunner:
        self._noisy = self._noisy or OnnxRunner(self._candidate.with_rounding_noise(), self._seconds, literal=True)
        return self._noisy

    def unoptimised(self) -> OnnxRunner:
        self._literal = self._literal or OnnxRunner(
            onnx_files.save_draft(self._candidate.literal), self._seconds, literal=True
        )
        return self._literal

    def follows_a_decision(self, output: str) -> bool:
        return output in self._candidate.decided_outputs

    def release_twins(self) -> None:
        """Free the further sessions' copies of the weights, until they are needed again."""
        self._prober = self._noisy = self._literal = None
