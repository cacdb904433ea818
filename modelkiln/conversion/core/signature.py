"""A model's inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from modelkiln.contract.report import Dimension, TensorSpec
from modelkiln.conversion.core.state import State


@dataclass(frozen=True)
class Signature:
    """The inputs that an original takes and the outputs that it gives. Axes with the same symbol are one axis."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    batch_axes: Mapping[str, int] = field(default_factory=dict)  # For inputs whose batch is not their first axis.
    # The shapes in the upload, for inputs that the caller wants at other sizes than it has fixed.
    saved_shapes: Mapping[str, list[Dimension]] = field(default_factory=dict)
    # By symbol, the sizes at which the model is usually fed. If free ones fail the check, the result has these.
    usual_sizes: Mapping[str, int] = field(default_factory=dict)
    # What the original keeps to itself between calls. Only the result has these further inputs and outputs.
    state: Sequence[State] = ()
    # A decoder's attention mask. Its last axis covers the earlier calls' tokens, and then this call's.
    history_mask: str | None = None

    @property
    def input_names(self) -> list[str]:
        return [spec.name for spec in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [spec.name for spec in self.outputs]
