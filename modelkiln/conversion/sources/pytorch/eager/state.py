"""Find out by running which of a module's buffers and attributes are state."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.tensors import BATCH, Tensors
from modelkiln.conversion.sources.pytorch.analysis.state import possible_state
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel, are_the_same
from modelkiln.conversion.sources.pytorch.eager.snapshot import Attributes, Snapshot
from modelkiln.conversion.sources.pytorch.memory import copied, mapped, parts
from modelkiln.conversion.sources.pytorch.program import Program
from modelkiln.conversion.sources.pytorch.state.refusals import unsupported_state

_CALLS = 8
_SHORT_SIZES = (2, 8)
_FAR_AHEAD = 2**20


def find_state(model: EagerModel, inputs: Sequence[TensorSpec], example: Tensors) -> tuple[list[str], list[Edit]]:
    """The names of the state, and a warning about whatever else every call changes."""
    with Snapshot(model.module) as as_loaded:
        changed = _changes(model, [_varied(example, 0), example], as_loaded)
        if written := as_loaded.written_parameters():
            hint = "Store the values that change in buffers, or upload what torch.jit.script(model).save() writes."
            raise unsupported_state(written, "its code writes to these parameters", hint)
        if not changed:
            return [], []
        restless = _changes(model, [example], Snapshot(model.module))
        sequences = [[_varied(each, call) for call in range(_CALLS)] for each in (example, *_short(inputs, example))]
        moving = _changes(model, sequences[0], Snapshot(model.module))
        state = _needed(model, sequences, list(dict.fromkeys([*changed, *moving])), as_loaded)
        as_loaded.restore()
        _step(model, example)
        # A delay or a warm-up may outlast those calls. A cache that is filled once does not move.
        while more := [name for name in moving if name not in state and _is_read(model, example, name, state)]:
            state += more
    if restless := [name for name in restless if name not in state]:
        summary = (
            f"Every call changes {listed(restless)}, and the result is that of a first call. If a later call depends "
            "on that, make forward() take it as an input and return its new value."
        )
        return state, [Edit.assumed("constant", summary, f"The first {_CALLS} calls do not depend on it.", restless)]
    return state, []


def unseen_state(program: Program) -> list[Edit]:
    """A warning if the compiled code has a way to keep state, which no call has taken."""
    if not (names := [value.name for value in possible_state(program.dataflow())]):
        return []
    summary = (
        f"The code may change {listed(names)}, which later calls read, and the result is that of a first call. To "
        "convert that as state, upload what torch.jit.script(model).save() writes."
    )
    return [Edit.assumed("state", summary, "No call that was tried depended on an earlier one.", names)]


def _short(inputs: Sequence[TensorSpec], example: Tensors) -> Iterator[Tensors]:
    """The example at short free sizes. One long call may push all earlier ones out of a window."""
    for most in _SHORT_SIZES:
        short = {
            spec.name: example[spec.name][
                (*(slice(None if isinstance(size, int) or size == BATCH else most) for size in spec.shape or ()), ...)
            ]
            for spec in inputs
        }
        if any(array.shape != example[name].shape for name, array in short.items()):
            yield short


def _varied(example: Tensors, call: int) -> Tensors:
    """Another input for each call, within the range of the example's values."""
    random = np.random.default_rng(call)

    def varied(array: Any) -> Any:
        if array.dtype.kind == "f":
            return np.asarray(array * random.random(array.shape), array.dtype)
        return array if call % 2 else np.zeros_like(array)

    return {name: varied(array) for name, array in example.items()}


def _step(model: EagerModel, feed: Tensors) -> Tensors:
    with contextlib.suppress(RunError):
        return model.step(feed)
    return {}


def _changes(model: EagerModel, feeds: Iterable[Tensors], before: Snapshot) -> list[str]:
    """What differs from the snapshot after any of these calls."""
    changed = []
    for feed in feeds:
        _step(model, feed)
        changed += before.changes()
    return list(dict.fromkeys(changed))


def _needed(
    model: EagerModel, sequences: Sequence[Sequence[Tensors]], changed: Sequence[str], as_loaded: Snapshot
) -> list[str]:
    """Those that the results depend on. Each is forgotten between calls, along with those found needless before it."""

    def results(forgotten: Collection[str]) -> list[Tensors]:
        calls = []
        for feeds in sequences:
            as_loaded.restore()
            for feed in feeds:
                as_loaded.restore_only(forgotten)
                calls.append(_step(model, feed))
        return calls

    expected, needless = results(()), list[str]()
    if all(map(are_the_same, expected, results(changed))):
        return []
    for name in changed:
        needless += [name] * all(map(are_the_same, expected, results([*needless, name])))
    return [name for name in changed if name not in needless]


def _is_read(model: EagerModel, example: Tensors, name: str, state: Sequence[str]) -> bool:
    """Whether other values in a tensor or a counter change what a call returns, or leaves in the state."""
    attributes = Attributes(model.module)

    def outcome(content: Any) -> Tensors:
        with Snapshot(model.module):
            attributes.write(name, content)
            results, kept = _step(model, example), parts([attributes.read(each) for each in state])
            return results | {f"{at}": np.array(x.detach()) for at, x in enumerate(kept) if isinstance(x, torch.Tensor)}

    content = attributes.read(name)
    if not all(isinstance(part, torch.Tensor | int | float) for part in parts(content)):
        return False
    return not are_the_same(outcome(copied({name: content})[name]), outcome(mapped(content, _shifted)))


def _shifted(part: Any) -> Any:
    """Another value. A counter is moved past any warm-up, unless its type is too narrow."""
    if isinstance(part, bool):
        return not part
    if isinstance(part, torch.Tensor) and part.element_size() < 4:
        return ~part if part.dtype == torch.bool else part + 1
    return part + _FAR_AHEAD
