"""Find state: what a model writes in one call, and its outputs depend on in the next."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.sources.pytorch.analysis.dataflow import MAY_COPY, Block, Call, Dataflow, Value, values_in

_INPUT = Value("an input")
_OVERWRITES = {"copy_", "fill_", "zero_"}
_READS_ONLY_A_SHAPE = {"dim", "empty_like", "new_ones", "new_zeros", "ones_like", "size", "sym_size", "zeros_like"}
_RUNNING_STATISTICS = ("running_mean", "running_var")


def find_state(flow: Dataflow, run_once: Callable[[], Dataflow]) -> list[str]:
    """The names of the state. `run_once` calls the model, and returns it with what it stores afterwards.

    A write that takes nothing from the inputs and changes nothing, such as masking pruned weights again, is no state.
    """
    written = _Walk(flow, ()).written
    if not written:
        return []
    walk = _Walk(flow, written)
    suspects = walk.sources_of(values_in(flow.graph.outputs)) & written
    if not suspects:
        return []
    # Whatever a suspect is updated from is carried from call to call too.
    while more := (walk.sources_of(suspects) & written) - suspects:
        suspects |= more
    if certain := {value for value in suspects & walk.surely_written if _INPUT in walk.sources_of([value])}:
        return sorted(value.name for value in certain)
    before = {value: (copy.deepcopy(flow.stored[value]), _version(flow.stored[value])) for value in suspects}
    after = run_once().stored
    return sorted(
        value.name
        for value, (content, version) in before.items()
        if not _is_same(content, after[value])
        or (_INPUT in walk.sources_of([value]) and version != _version(after[value]))
    )


def updated_inputs(flow: Dataflow) -> list[int]:
    """The positions of the inputs that it writes other inputs into, and does not return, as with a cache."""
    walk, inputs = _Walk(flow, ()), set(flow.graph.inputs)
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
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return isinstance(one, int | float | str) and one == other


class _Walk:
    """One pass through a model, which follows the inputs and the `tracked` stored values to all that they affect."""

    def __init__(self, flow: Dataflow, tracked: Collection[Value]) -> None:
        self.written: set[Value] = set()
        self.surely_written: set[Value] = set()  # Not only through a reshape or the like, which may have copied.
        self._memory: dict[Value, set[Value]] = {}  # For a view: the values whose memory it may share.
        self._maybe_copies: set[Value] = set()
        self._whole: set[Value] = set(flow.stored)  # Those that cover all of their memory.
        self._sources = defaultdict[Value, set[Value]](set, {value: {value} for value in tracked})
        self._sources.update({value: {_INPUT, value} for value in flow.graph.inputs})
        self._rebound = {call.arguments.get("self") for call in flow.graph.all_calls() if call.operator == "SetAttr"}
        for call in flow.graph.calls:
            self._step(call, None)

    def sources_of(self, values: Iterable[Value]) -> set[Value]:
        parts = (part for value in values for part in self.owners(value) | ({value} - self._rebound))
        return {source for part in parts for source in self._sources[part]}

    def owners(self, value: Value) -> set[Value]:
        return self._memory.get(value, {value})

    def _step(self, call: Call, conditions: set[Value] | None) -> None:
        """`conditions` has the sources that decide whether the call is made, or is None if it always is."""
        sources = self.sources_of(self._read_by(call)) | (conditions or set())
        if call.operator == "SetAttr" and not call.written:
            self._rebind(call.arguments["self"], values_in(call.arguments["value"]), sources, conditions is None)
        for target in [*call.written, *_updated_statistics(call)]:
            is_replaced = conditions is None and call.operator in _OVERWRITES and target in self._whole
            self._write(target, sources, is_replaced)
        # The second turn sees what the first has carried round a loop.
        for block in call.blocks * (1 if call.operator == "If" else 2):
            self._enter(call, block, sources)
        for result in call.results:
            self._share(result, call.aliased)
            # A view has its owner's contents at the time of reading, and not those that it was made with.
            others = (value for value in self._read_by(call) if value not in call.aliased)
            inherited = (source for value in call.aliased if not value.is_stored for source in self._sources[value])
            self._sources[result] |= {*self.sources_of(others), *inherited} if call.aliased else sources
            if call.operator in MAY_COPY:
                self._sources[result] |= sources
                self._maybe_copies.add(result)
            if (call.operator == "GetAttr" or call.written) and self._whole.issuperset(call.aliased):
                self._whole.add(result)

    def _read_by(self, call: Call) -> list[Value]:
        if call.operator in ("device", "dtype"):  # These are the same at every call.
            return []
        arguments = {name: argument for name, argument in call.arguments.items() if name != "momentum"}
        if call.operator in _OVERWRITES or call.operator == "SetAttr":
            arguments.pop("self", None)
        if _updated_statistics(call):
            arguments = {name: argument for name, argument in arguments.items() if name not in _RUNNING_STATISTICS}
        values = values_in(arguments)
        if call.operator in _READS_ONLY_A_SHAPE:  # Writing in place keeps a shape.
            return [value for value in values if not (value in self._whole and self._keeps_its_shape(value))]
        return values

    def _keeps_its_shape(self, value: Value) -> bool:
        return all(owner.is_stored and owner not in self._rebound for owner in self.owners(value))

    def _share(self, view: Value, shared: Iterable[Value]) -> None:
        for value in shared:
            self._memory.setdefault(view, set()).update(self.owners(value))
            if value in self._maybe_copies:
                self._maybe_copies.add(view)

    def _write(self, target: Value, sources: set[Value], is_replaced: bool) -> None:
        owners = self.owners(target)
        for owner in owners:
            self._sources[owner] = set(sources) if is_replaced and len(owners) == 1 else self._sources[owner] | sources
        stored = {owner for owner in owners if owner.is_stored}
        self.written |= stored
        if target not in self._maybe_copies:
            self.surely_written |= stored

    def _rebind(self, attribute: Value, new: list[Value], sources: set[Value], is_certain: bool) -> None:
        self.written.add(attribute)
        self.surely_written.add(attribute)
        holder = Value(f"{attribute.name}, set {len(self._sources)}")
        self._sources[holder] = set(sources)
        owners = {holder, *(owner for value in new for owner in self.owners(value))}
        self._memory[attribute] = owners if is_certain else owners | self.owners(attribute)

    def _enter(self, call: Call, block: Block, sources: set[Value]) -> None:
        given = values_in(call.arguments)
        for value, argument in zip(reversed(block.inputs), reversed(given), strict=False):
            self._share(value, [argument])
        for value in block.inputs:
            self._sources[value] |= sources | self.sources_of(call.results)
        for inner in block.calls:
            self._step(inner, sources)
        for result, output in zip(reversed(call.results), reversed(block.outputs), strict=False):
            outputs = values_in(output if len(call.results) > 1 else block.outputs)
            self._sources[result] |= self.sources_of(outputs)
            self._share(result, values_in(output))


def _updated_statistics(call: Call) -> list[Value]:
    """The running statistics that a normalisation in training mode updates, without reading them for its result."""
    is_training = True in (call.arguments.get("training"), call.arguments.get("use_input_stats"))
    return values_in([call.arguments.get(name) for name in _RUNNING_STATISTICS]) if is_training else []


def stateful_model(name: str, state: list[str]) -> ModelkilnError:
    """The refusal of a model that keeps state in these buffers or attributes."""
    hint = (
        "Make forward() take the state as an input and return its new value. If it is updated only for training, "
        "call eval() before saving the model."
    )
    if any("fake_quant" in each or "activation_post_process" in each for each in state):
        hint = "These are observers for quantisation. Save what torch.ao.quantization.convert(model.eval()) returns."
    message = f"{name} keeps state from one call to the next, in {listed(state)}, and an ONNX model keeps none."
    return ModelkilnError("unsupported_op", message, hint, state=state)
