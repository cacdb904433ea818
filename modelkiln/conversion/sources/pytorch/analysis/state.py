"""Find state: what a model writes in one call, and its outputs depend on in the next."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.analysis.dataflow import Dataflow, Value, values_in
from modelkiln.conversion.sources.pytorch.analysis.dependence import INPUT, Dependence
from modelkiln.conversion.sources.pytorch.memory import share_memory


def possible_state(flow: Dataflow) -> list[Value]:
    """What it writes and an output depends on, directly or through another such value, in the order of first use."""
    first = Dependence(flow, ())
    if not first.written:
        return []
    in_place = [flow.stored[value] for value in first.writers]
    written = first.written | {value for value, content in flow.stored.items() if share_memory(content, in_place)}
    walk = Dependence(flow, written)
    found = walk.sources_of(values_in(flow.graph.outputs)) & written
    while more := (walk.sources_of(found) & written) - found:
        found |= more
    return [value for value in flow.stored if value in found]


def find_state(flow: Dataflow, possible: Sequence[Value], run_once: Callable[[], Dataflow]) -> list[Value]:
    """The state among `possible`. `run_once` calls the model, and returns it with what it stores afterwards.

    A write that takes nothing from the inputs and changes nothing, such as masking pruned weights again, is no state.
    """
    walk = Dependence(flow, possible)
    before = {value: (copy.deepcopy(flow.stored[value]), _version(flow.stored[value])) for value in possible}
    after = run_once().stored
    state = {
        value
        for value, (content, version) in before.items()
        if not _is_same(content, after[value])
        or (INPUT in walk.sources_of([value]) and (value in walk.surely_written or version != _version(after[value])))
    }
    # What is updated from state may first change many calls later, as at the end of a delay line.
    while more := {value for value in possible if walk.sources_of([value]) & state} - state:
        state |= more
    return [value for value in possible if value in state]


def updated_inputs(flow: Dataflow) -> list[int]:
    """The positions of the inputs that it writes other inputs into, and does not return, as with a cache."""
    walk, inputs = Dependence(flow, ()), set(flow.graph.inputs)
    returned = {owner for value in values_in(flow.graph.outputs) for owner in walk.owners(value)}
    return [
        position
        for position, value in enumerate(flow.graph.inputs)
        if value not in returned and walk.sources_of([value]) & inputs - {value}
    ]


def _version(content: Any) -> int | None:
    return content._version if isinstance(content, torch.Tensor) else None


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return torch.equal(one, other)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return isinstance(one, int | float | str | None) and one == other
