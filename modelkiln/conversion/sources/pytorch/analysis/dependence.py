"""Follow a model's inputs and stored values to all that they affect, through views and writes in place."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from modelkiln.conversion.sources.pytorch.analysis.dataflow import MAY_COPY, Block, Call, Dataflow, Value, values_in

INPUT = Value("an input")
_OVERWRITES = {"copy_", "fill_", "zero_"}
_READS_ONLY_A_SHAPE = {"dim", "empty_like", "new_ones", "new_zeros", "ones_like", "size", "sym_size", "zeros_like"}
_RUNNING_STATISTICS = ("running_mean", "running_var")


class Dependence:
    """One pass through a model, which follows the inputs and the `tracked` stored values to all that they affect."""

    def __init__(self, flow: Dataflow, tracked: Collection[Value]) -> None:
        self.written: set[Value] = set()
        self.surely_written: set[Value] = set()  # Not only through a reshape or the like, which may have copied.
        self.writers = defaultdict[Value, list[Call]](list)  # For a stored value: the calls that write to it in place.
        self._memory: dict[Value, set[Value]] = {}  # For a view: the values whose memory it may share.
        self._maybe_copies: set[Value] = set()
        self._whole: set[Value] = set(flow.stored)  # Those that cover all of their memory.
        self._sources = defaultdict[Value, set[Value]](set, {value: {value} for value in tracked})
        self._sources.update({value: {INPUT, value} for value in flow.graph.inputs})
        self.rebound = {call.arguments.get("self") for call in flow.graph.all_calls() if call.operator == "SetAttr"}
        for call in flow.graph.calls:
            self._step(call, None)

    def sources_of(self, values: Iterable[Value]) -> set[Value]:
        parts = (part for value in values for part in self.owners(value) | ({value} - self.rebound))
        return {source for part in parts for source in self._sources[part]}

    def owners(self, value: Value) -> set[Value]:
        return self._memory.get(value, {value})

    def _step(self, call: Call, conditions: set[Value] | None) -> None:
        """`conditions` has the sources that decide whether the call is made, or is None if it always is."""
        sources = self.sources_of(self._read_by(call)) | (conditions or set())
        if call.operator == "SetAttr" and not call.written:
            self._rebind(call.arguments["self"], values_in(call.arguments["value"]), sources, conditions is None)
        for target in [*call.written, *updated_statistics(call)]:
            is_replaced = conditions is None and call.operator in _OVERWRITES and target in self._whole
            place = set() if target in self._whole else self._sources[target]  # Such as the index into a ring buffer.
            self._write(call, target, sources | place, is_replaced)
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
        if updated_statistics(call):
            arguments = {name: argument for name, argument in arguments.items() if name not in _RUNNING_STATISTICS}
        values = values_in(arguments)
        if call.operator in _READS_ONLY_A_SHAPE:  # Writing in place keeps a shape.
            return [value for value in values if not (value in self._whole and self._keeps_its_shape(value))]
        return values

    def _keeps_its_shape(self, value: Value) -> bool:
        return all(owner.is_stored and owner not in self.rebound for owner in self.owners(value))

    def _share(self, view: Value, shared: Iterable[Value]) -> None:
        for value in shared:
            self._memory.setdefault(view, set()).update(self.owners(value))
            if value in self._maybe_copies:
                self._maybe_copies.add(view)

    def _write(self, call: Call, target: Value, sources: set[Value], is_replaced: bool) -> None:
        owners = self.owners(target)
        for owner in owners:
            self._sources[owner] = set(sources) if is_replaced and len(owners) == 1 else self._sources[owner] | sources
        stored = {owner for owner in owners if owner.is_stored}
        self.written |= stored
        for owner in stored:
            self.writers[owner].append(call)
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


def updated_statistics(call: Call) -> list[Value]:
    """The running statistics that a normalisation in training mode updates, without reading them for its result."""
    is_training = True in (call.arguments.get("training"), call.arguments.get("use_input_stats"))
    return values_in([call.arguments.get(name) for name in _RUNNING_STATISTICS]) if is_training else []
