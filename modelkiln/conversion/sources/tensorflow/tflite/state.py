"""Decide what a TFLite model carries from one call to the next, and make inputs and outputs of it."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.core.state import State, state_names
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer
from modelkiln.conversion.sources.tensorflow.tflite.dependence import needed_for
from modelkiln.conversion.sources.tensorflow.tflite.editing import Editor, fill
from modelkiln.conversion.sources.tensorflow.tflite.recurrent import STATES, recurrent_layers
from modelkiln.conversion.sources.tensorflow.tflite.selection import USE_ITS_SOURCE
from modelkiln.conversion.sources.tensorflow.tflite.stored_values import copy_stored, grid_of
from modelkiln.conversion.sources.tensorflow.tflite.variable_threading import Carried
from modelkiln.conversion.sources.tensorflow.tflite.variables import no_first_value


def expose_state(model: Any, written: Sequence[Carried], outputs: Collection[int]) -> list[Carried]:
    """Add an input and an output for each piece of state that `outputs` depend on. The rest become constants."""
    main, state = model.subgraphs[0], _affecting(model, written, outputs)
    main.inputs = [*flatbuffer.numbers(main.inputs), *(each.before for each in state)]
    if state:  # Such a model is called without a reset, so its fused layers go on from their last state too.
        fused = _affecting(model, [*state, *_fused_state(model)], outputs)[len(state) :]
        main.inputs += [each.before for each in fused]
        state += fused
    main.outputs = [*flatbuffer.numbers(main.outputs), *(each.after for each in state)]
    for each in (each for each in written if each not in state):
        tensor = main.tensors[each.before]
        fill(
            model, tensor, np.zeros(tensor.shape, flatbuffer.dtype_of(tensor)) if each.initial is None else each.initial
        )
    return state


def describe(state: Sequence[Carried], taken: Collection[str]) -> list[State]:
    """The state as the signature lists it, with names that are not `taken`. Refuses what ONNX cannot carry."""
    described = []
    for each, (before, after) in zip(state, state_names((each.name for each in state), taken), strict=True):
        if each.initial is None:
            raise no_first_value([each.name])
        shape = list(each.initial.shape)
        if other := next((sizes for sizes in each.shapes if not _fits(shape, sizes)), None):
            message = (
                f"The variable {each.name} changes its shape from {shape} to {other}. LiteRT reads a variable with "
                "one fixed shape, so the file does not compute what its source model did."
            )
            raise ModelkilnError("unsupported_op", message, USE_ITS_SOURCE)
        described.append(State(before, after, each.initial, shape))
    return described


def _fits(shape: list[int], sizes: list[int]) -> bool:
    """Whether a tensor with these sizes can have the shape. TFLite gives none where it does not know the rank."""
    return not sizes or (len(sizes) == len(shape) and all(b in (a, -1) for a, b in zip(shape, sizes, strict=True)))


def _affecting(model: Any, candidates: Sequence[Carried], outputs: Collection[int]) -> list[Carried]:
    """Those whose value before a call reaches an output, in that call or through another of them in a later one."""
    state: list[Carried] = []
    while True:
        needed = needed_for(model, model.subgraphs[0], [*outputs, *(each.after for each in state)])
        found = [each for each in candidates if each.before in needed]
        if len(found) == len(state):
            return state
        state = found


def _fused_state(model: Any) -> Iterator[Carried]:
    """The variable tensors of fused layers. LiteRT begins them at zero."""
    main, seen = model.subgraphs[0], set()
    for layer in (layer for layer in recurrent_layers(model) if layer.subgraph is main):
        kept = layer.kept_states()
        if not set(kept) <= set(layer.unset_states()):
            message = (
                f"{layer.kind} at {layer.name} cannot be converted in a model with state: its first state is computed "
                "from constants, and LiteRT may or may not compute that again for the next call."
            )
            raise ModelkilnError("unsupported_op", message, USE_ITS_SOURCE, operators={layer.kind: [layer.name]})
        for role, number in ((role, each.get(role, -1)) for each in layer.directions() for role in STATES):
            if number in kept and number not in seen:
                seen.add(number)
                tensor = main.tensors[number]
                tensor.shapeSignature, grid = None, grid_of(tensor)
                zeros = np.full(tensor.shape, grid.zero if grid else 0, flatbuffer.dtype_of(tensor))
                yield Carried(f"{layer.name}/{role}", number, copy_stored(Editor(model, main), number), zeros)
