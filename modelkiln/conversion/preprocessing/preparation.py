"""What the makers of samples share."""

from collections.abc import Collection
from dataclasses import dataclass

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.contract.options import PreprocessOptions
from modelkiln.contract.report import Findings, TensorSpec
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.preprocessing.processors import Processors


@dataclass(frozen=True)
class Preparation:
    """The inputs that still need samples, and all that says how to make them."""

    inputs: dict[str, TensorSpec]  # By the upload's own names, which are those that a processor gives.
    asked: PreprocessOptions
    processors: Processors
    findings: Findings
    is_a_stream: bool = False  # Then the samples are consecutive calls, and their order matters.
    is_a_decoder: bool = False

    def taken_from(self, given: Tensors) -> Tensors:
        """Those of a processor's arrays that the model takes, under the names of the result."""
        return {spec.name: given[own] for own, spec in self.inputs.items() if own in given}

    def say(self, summary: str, evidence: str) -> None:
        self.findings.record(Edit.inferred("samples", summary, evidence))

    def leave_unused(self, keys: Collection[str], reason: str) -> None:
        """Warn of those of these keys that the caller has given, who may believe that they took effect."""
        if given := list(self.asked.model_dump(exclude_defaults=True, include=set(keys))):
            summary = f"Did not apply {spelt_out(given)}, since {reason}."
            self.findings.record(Edit.assumed("samples", summary, "The samples were made without.", given))


def spelt_out(keys: Collection[str]) -> str:
    """Keys of `preprocess`, as a message names them."""
    return listed(f"`preprocess.{key}`" for key in keys)
