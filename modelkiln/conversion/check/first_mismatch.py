"""Find the first tensor where the ONNX model and the original part."""

from collections.abc import Mapping
from dataclasses import dataclass

from modelkiln.conversion.check.difference import Tolerance, compare
from modelkiln.conversion.check.reference import Reference, Trial
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.sources.interface import probe_name


@dataclass(frozen=True)
class FirstMismatch:
    tensor: str
    operator: str
    description: str

    @property
    def layer(self) -> str:
        """Frameworks name an operator after the layer that made it: `block/dense/MatMul:0`."""
        node = self.tensor.rpartition(":")[0] or self.tensor
        return node.rpartition("/")[0] or node


def first_difference(
    tensors: Mapping[str, str], prober: OnnxRunner, reference: Reference, trial: Trial, tolerance: Tolerance
) -> FirstMismatch | None:
    """`prober` exposes all of `tensors`, which are in the order computed."""
    ours = prober.run(trial.feed, [probe_name(name) for name in tensors])
    theirs = reference.inner(trial, trial.whole_feed, list(tensors), {})
    for name, operator in tensors.items():
        difference = compare(theirs[name], ours[probe_name(name)], tolerance)
        if not difference.acceptable:
            return FirstMismatch(name, operator, difference.description)
    return None
