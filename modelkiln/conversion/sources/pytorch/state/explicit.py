"""Make the state of a TorchScript or torch.export program explicit."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.state import State
from modelkiln.conversion.core.tensors import BATCH
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.pytorch.analysis.dataflow import Value
from modelkiln.conversion.sources.pytorch.analysis.state import find_state
from modelkiln.conversion.sources.pytorch.first_run import step_program
from modelkiln.conversion.sources.pytorch.memory import Memory
from modelkiln.conversion.sources.pytorch.program import Program
from modelkiln.conversion.sources.pytorch.state.histories import Histories
from modelkiln.conversion.sources.pytorch.state.layout import find_layout, piece_tensors
from modelkiln.conversion.sources.pytorch.state.refusals import refuse_inexact_state


@dataclass(frozen=True)
class ExplicitState:
    """The state that the exporter's copy now takes and returns, with an example of each piece."""

    inputs: list[TensorSpec]  # The model's own. A batch is fixed here if the state lets it run at no other.
    attributes: Sequence[str] = ()
    pieces: Sequence[State] = ()
    examples: Sequence[torch.Tensor] = ()

    @property
    def output_names(self) -> list[str]:
        return [piece.output for piece in self.pieces]

    def with_batch_axes(self, axes: Mapping[str, int]) -> list[State]:
        """The pieces, of which those that a recurrent layer takes have their rows where it expects them."""
        return [
            piece if BATCH in piece.shape else replace(piece, batch_axis=axes.get(piece.input, piece.batch_axis))
            for piece in self.pieces
        ]


def make_state_explicit(
    edited: Program,
    possible: Sequence[Value],
    inputs: list[TensorSpec],
    examples: Sequence[torch.Tensor],
    taken: Sequence[str],
    context: Context,
) -> ExplicitState:
    """Edit the exporter's copy, if any of the `possible` state is real. `taken` has the names of the results."""
    if not possible:
        return ExplicitState(inputs)
    flow, memory = edited.dataflow(), Memory(edited, [value.name for value in possible])
    with torch.no_grad():
        state = find_state(flow, possible, lambda: edited.after_a_call([each.clone() for each in examples]))
    if not state:
        return ExplicitState(inputs)
    memory.restore()
    refuse_inexact_state(flow, state)
    edited.memory = Memory(edited, [value.name for value in state])
    step = functools.partial(step_program, edited)
    histories = Histories(edited.memory, step, inputs, examples)
    layout = find_layout(edited.memory.saved, histories)
    context.findings.record(*layout.edits())
    pieces = layout.states([*taken, *(spec.name for spec in inputs)])
    edited.expose_state(layout.forms, [piece.spec for piece in pieces])
    return ExplicitState(histories.usable_inputs(), list(layout.forms), pieces, piece_tensors(layout.forms))
