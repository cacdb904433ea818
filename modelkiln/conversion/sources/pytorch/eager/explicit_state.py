"""Call a module with its state as further inputs and results, so that a recording of it keeps none."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.state import State
from modelkiln.conversion.core.tensors import BATCH, Tensors
from modelkiln.conversion.sources.interface import Context, Exporter
from modelkiln.conversion.sources.pytorch.analysis.state import possible_state
from modelkiln.conversion.sources.pytorch.eager import recording
from modelkiln.conversion.sources.pytorch.eager.exporter import EagerExporter
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel, as_tensors
from modelkiln.conversion.sources.pytorch.eager.snapshot import Attributes, Snapshot
from modelkiln.conversion.sources.pytorch.exporter import TorchExporter, with_state_as_io
from modelkiln.conversion.sources.pytorch.memory import Memory, mapped
from modelkiln.conversion.sources.pytorch.program import Program, named_results
from modelkiln.conversion.sources.pytorch.state import refusals
from modelkiln.conversion.sources.pytorch.state.explicit import make_state_explicit
from modelkiln.conversion.sources.pytorch.state.histories import Histories, History, are_close
from modelkiln.conversion.sources.pytorch.state.layout import Layout, find_layout, piece_tensors

# A recording loses sight of what is written through `.data`. Without gradients, a view does the same.
_DATA_AS_A_VIEW = property(lambda tensor: tensor.detach(), lambda tensor, new: tensor.copy_(new))

_log = logging.getLogger(__name__)


class _ModuleMemory(Memory):
    """A module's state. Restoring it also undoes whatever else a call has changed."""

    def __init__(self, module: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__(Attributes(module), names)
        self._as_loaded = Snapshot(module)

    def restore(self) -> None:
        self._as_loaded.restore()


def stateful_exporter(
    model: EagerModel,
    names: Sequence[str],
    signature: Signature,
    result_names: Sequence[str],
    examples: Sequence[Tensors],
    context: Context,
) -> tuple[Signature, Exporter]:
    """The signature with its state, and an exporter. `names` are the buffers and attributes that are state."""
    memory, inputs = _ModuleMemory(model.module, names), signature.input_names
    for name, content in memory.saved.items():
        refusals.refuse_other_types(name, content)

    def step(tensors: Sequence[torch.Tensor]) -> Tensors:
        return model.step({name: tensor.numpy() for name, tensor in zip(inputs, tensors, strict=True)})

    tensors = [as_tensors(examples[0])[name] for name in inputs]
    histories = Histories(memory, step, signature.inputs, tensors)
    layout = find_layout(memory.saved, histories)
    state = layout.states([*inputs, *result_names])
    explicit, examples = _explicit(model, inputs, layout, state), list(_with_state(model, examples, memory, state))
    is_right, is_complete = _try_a_trace(explicit, examples[0], layout, histories.all[:2])
    if not is_complete and (program := _compiled(model, inputs)):
        found = make_state_explicit(
            program, possible_state(program.dataflow()), signature.inputs, tensors, result_names, context
        )
        signature = _with_pieces(signature, found.inputs, found.pieces, model.module)
        results, given = [*result_names, *found.output_names], [*tensors, *found.examples]
        return signature, TorchExporter(program, with_state_as_io(signature), results, given, context)
    if not is_right:
        why = "a trace of one call is not valid for other calls, and torch.jit.script cannot compile the code"
        hint = "Choose between the cases with torch.where, or make the module one that torch.jit.script compiles."
        raise refusals.unsupported_state(names, why, hint)
    context.findings.record(*layout.edits())
    signature = _with_pieces(signature, histories.usable_inputs(), state, model.module)
    results = [*result_names, *(piece.output for piece in state)]
    return signature, EagerExporter(explicit, with_state_as_io(signature), results, examples, context)


def _compiled(model: EagerModel, inputs: Sequence[str]) -> Program | None:
    """The module with all the branches of its code, if it compiles."""
    try:
        return recording.as_program(recording.script(model), inputs) if model.is_called_in_order else None
    except MemoryError:
        raise
    except Exception:  # The compiler raises whatever it trips over.
        _log.exception("The module does not compile")
        return None


def _with_pieces(signature: Signature, inputs: list[TensorSpec], state: Sequence[State], module: Any) -> Signature:
    return replace(signature, inputs=inputs, state=[_with_recurrent_rows(piece, module) for piece in state])


def _with_recurrent_rows(piece: State, module: torch.nn.Module) -> State:
    """The state of a recurrent layer is [layers, batch, size]."""
    layers = (layer for layer in module.modules() if isinstance(layer, torch.nn.RNNBase))
    ends = {(layer.num_layers, size) for layer in layers for size in (layer.hidden_size, layer.proj_size)}
    is_recurrent = len(piece.shape) == 3 and BATCH not in piece.shape and tuple(piece.shape[::2]) in ends
    return replace(piece, batch_axis=1) if is_recurrent else piece


def _explicit(model: EagerModel, inputs: Sequence[str], layout: Layout, state: Sequence[State]) -> EagerModel:
    def call(module: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
        attributes, given = Attributes(module), (tensors[piece.input].clone() for piece in state)
        for name, form in layout.forms.items():
            attributes.write(name, mapped(form, lambda _: next(given)))
        with patch.object(torch.Tensor, "data", _DATA_AS_A_VIEW):
            results = model.call(module, {name: tensors[name] for name in inputs})
        return results, piece_tensors({name: attributes.read(name) for name in layout.forms})

    return EagerModel(model.module, call)


def _with_state(
    model: EagerModel, examples: Sequence[Tensors], memory: Memory, state: Sequence[State]
) -> Iterator[Tensors]:
    """Each example with the state that calls on it leave. A history is longer in each than in the one before."""
    for number, example in enumerate(examples):
        for call in range(number + 2):
            if not call or model.takes(example):
                model.step(example)
        tensors = piece_tensors(memory.current())
        memory.restore()
        yield example | {piece.input: tensor.numpy() for piece, tensor in zip(state, tensors, strict=True)}


def _try_a_trace(
    model: EagerModel, example: Tensors, layout: Layout, histories: Sequence[History]
) -> tuple[bool, bool]:
    """Whether a trace repeats these calls, and whether it also holds every path that values could choose."""
    try:
        traced, reads = recording.trace(model, example)
    except MemoryError:
        raise
    except Exception:  # The exporter reports this, unless the module compiles.
        return True, False
    is_right = all(_repeats(traced, history, layout) for history in histories)
    return is_right, is_right and not any(read.origin.is_data for read in reads)


def _repeats(traced: Any, history: History, layout: Layout) -> bool:
    state = [piece.initial_for(history.batch) for piece in layout.pieces]
    for feed, expected in zip(history.feeds, history.results, strict=False):
        try:
            with torch.no_grad(), torch.jit._fuser.optimized_execution(False):
                results = traced(*(each.clone() for each in feed), *state)
        except RuntimeError:
            return False
        own, state = named_results(results[: len(expected)]), list(results[len(expected) :])
        if not are_close(expected, dict(zip(expected, own.values(), strict=True))):
            return False
    return True
