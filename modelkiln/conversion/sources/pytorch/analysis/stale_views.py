"""Find writes in place that another name for the same memory is later read through."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from modelkiln.conversion.sources.pytorch.analysis.dataflow import Block, Call, Dataflow, Value, values_in

# These change how a tensor is laid out or tracked, and none of its elements.
RESHAPES_IN_PLACE = {
    "detach_",
    "requires_grad_",
    "squeeze_",
    "swapaxes_",
    "swapdims_",
    "t_",
    "transpose_",
    "unsqueeze_",
}
_ELEMENT_OF_A_LIST = {"ListUnpack", "__getitem__"}
_READS_ONLY_A_SHAPE = {"dim", "numel", "size"}


@dataclass(frozen=True)
class SharedWrite:
    """A write, and the other values that must show it."""

    call: Call
    target: Value
    readers: frozenset[Value]


class Aliases:
    """Which values of a TorchScript graph share memory. `copies` are the results of reshapes that are known to copy."""

    def __init__(self, flow: Dataflow, copies: Collection[Value] = ()) -> None:
        self.same: dict[Value, Value] = {}  # For the result of a write: the tensor that was written.
        self.views: dict[Value, Call] = {}  # For a view of one tensor, or a list of such: the call that makes it.
        self._copies = copies
        self._owners: dict[Value, set[Value]] = {}
        self._holders = defaultdict[Value, set[Value]](set)
        self._made: dict[Value, int] = {}
        self._last_read: dict[Value, float] = {}
        self._writes: list[tuple[Call, int, list[int], set[Value]]] = []
        self._stored_back: set[Value] = set()
        self._tuples: dict[Value, list[Any]] = {}
        self._attributes: dict[Value, Value] = {}
        self._rebound = {call.arguments.get("self") for call in flow.graph.all_calls() if call.operator == "SetAttr"}
        self._position, self._top = 0, flow.graph
        self._walk(flow.graph, [])
        self._last_read |= {self.itself(value): math.inf for value in values_in(flow.graph.outputs)}

    def itself(self, value: Value) -> Value:
        return self.same.get(value, value)

    def parent(self, view: Value) -> Value:
        return self.itself(self.views[view].aliased[0])

    def root(self, value: Value) -> Value:
        """The tensor that it is a view of, through any number of steps."""
        value = self.itself(value)
        return self.root(self.parent(value)) if value in self.views else value

    def shared_writes(self) -> list[SharedWrite]:
        found = []
        for call, position, loops, holders in self._writes:
            target = self.itself(call.written[0])
            # What was made before a loop is read after the write even from the top of its body, in the next turn.
            readers = frozenset(
                value
                for value in holders - {target}
                if self._last_read.get(value, 0) > min([position, *(at for at in loops if self._made[value] < at)])
                and (value.is_tensor or target not in self._stored_back)
            )
            # The exporter takes a write to a slice for one to the whole, and gives that as the write's result.
            if readers or (target in self.views and self.views[target].operator in ("select", "slice")):
                found.append(SharedWrite(call, target, readers))
        return found

    def _walk(self, block: Block, loops: list[int]) -> None:
        for value in block.inputs:
            self._made[value] = self._position
        for call in block.calls:
            self._position += 1
            position, given = self._position, values_in(call.arguments)
            if call.operator not in _READS_ONLY_A_SHAPE:
                self._last_read |= {self.itself(value): position for value in given}
            for inner in call.blocks:
                for value, argument in zip(reversed(inner.inputs[1:]), reversed(given), strict=False):
                    self._share(value, [argument])
                self._walk(inner, loops + [position] * (call.operator == "Loop"))
                self._position += 1
                self._last_read |= {self.itself(value): self._position for value in values_in(inner.outputs)}
            self._made |= dict.fromkeys(call.results, self._position)
            self._follow(call, loops, block is self._top)

    def _follow(self, call: Call, loops: list[int], is_at_the_top: bool) -> None:
        if call.written and call.operator not in RESHAPES_IN_PLACE:
            self._write(call, loops)
        elif call.blocks:
            for inner in call.blocks:
                for result, output in zip(reversed(call.results), reversed(inner.outputs), strict=False):
                    self._share(result, values_in(output))
        elif call.operator == "GetAttr" and call.results[0].is_tensor and call.aliased[0] not in self._rebound:
            if first := self._attributes.get(call.aliased[0]):
                self.same[call.results[0]] = first
            elif is_at_the_top:
                self._attributes[call.aliased[0]] = call.results[0]
        elif call.operator == "TupleUnpack" and call.aliased and (parts := self._tuples.get(call.aliased[0])):
            pairs = zip(call.results, parts, strict=True)
            self.same |= {result: self.itself(part) for result, part in pairs if isinstance(part, Value)}
        elif call.operator == "ListUnpack" and call.aliased and call.aliased[0] not in self._owners:
            return  # An operator has made the list, of tensors that do not overlap.
        elif call.aliased and call.operator != "GetAttr":
            if call.operator == "TupleConstruct":
                self._tuples[call.results[0]] = list(call.arguments.values())
            source = call.aliased[0]
            is_a_view = source.is_tensor and "Construct" not in call.operator and len(call.aliased) == 1
            for result in (result for result in call.results if result not in self._copies):
                self._share(result, call.aliased)
                if is_a_view or (call.operator in _ELEMENT_OF_A_LIST and source in self.views):
                    self.views[result] = call

    def _write(self, call: Call, loops: list[int]) -> None:
        target = self.itself(call.written[0])
        if target.is_tensor:
            holders = {value for owner in self._owners_of(target) for value in (owner, *self._holders[owner])}
            self._writes.append((call, self._position, loops, holders))
        else:  # A list or a dictionary, which now holds the other arguments.
            self._share(target, values_in(call.arguments))
            self._stored_back.update(self.itself(value) for value in call.aliased if call.operator == "_set_item")
        self.same |= {result: target for result in call.results[:1] if result.is_tensor == target.is_tensor}

    def _owners_of(self, value: Value) -> set[Value]:
        return {value, *self._owners.get(value, ())}

    def _share(self, value: Value, sources: list[Value]) -> None:
        for owner in {owner for source in sources for owner in self._owners_of(self.itself(source))}:
            self._owners.setdefault(value, set()).add(owner)
            self._holders[owner].add(value)
