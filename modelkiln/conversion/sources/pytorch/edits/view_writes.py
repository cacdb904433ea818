"""Rewrite writes through views, which the TorchScript exporter drops, as new contents for the tensor beneath.

Each such write is made on a copy of the view, which is then put back step by step. Every view of that tensor is
made afresh where it is read.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.sources.pytorch.analysis.dataflow import MAY_COPY, Call, Dataflow, Value
from modelkiln.conversion.sources.pytorch.analysis.script_reader import read_script, value_for
from modelkiln.conversion.sources.pytorch.analysis.stale_views import RESHAPES_IN_PLACE, Aliases, SharedWrite
from modelkiln.conversion.sources.pytorch.edits.probe import observe

_KEEPS_THE_SHAPE = {
    *("alias", "alpha_dropout", "contiguous", "cpu", "data", "detach", "detach_", "dropout", "feature_alpha_dropout"),
    *("feature_dropout", "requires_grad_", "to", "type_as"),
}
_KEEPS_THE_ORDER = {"flatten", "ravel", "reshape", "reshape_as", "squeeze", "unflatten", "unsqueeze", "view", "view_as"}
_CHANGES_THE_TYPE = {"imag", "real", "view_as_complex", "view_as_real"}
_END = 2**63 - 1
_SNIPPETS = f"""
def cloned(view: Tensor):
    return view.clone()

def typed(new: Tensor, view: Tensor):
    return new.type_as(view)

def copied(view: Tensor, source: Tensor):
    return source.type_as(view).expand_as(view)

def overwritten(base: Tensor, new: Tensor):
    return base.copy_(new)

def reshaped_back(base: Tensor, new: Tensor):
    return new.reshape_as(base)

def with_slice(base: Tensor, new: Tensor, dim: int, start: int):
    before = torch.ops.aten.slice(base, dim, 0, start, 1)
    after = torch.ops.aten.slice(base, dim, before.size(dim) + new.size(dim), {_END}, 1)
    return torch.cat([before, new, after], dim)

def with_selection(base: Tensor, new: Tensor, dim: int, index: int):
    layer = new.unsqueeze(dim)
    return base.scatter(dim, torch.zeros_like(layer, dtype=4) + index % base.size(dim), layer)

def places_in(base: Tensor):
    return torch.arange(base.numel(), dtype=4).reshape_as(base)

def put(view: Tensor, indices: List[Optional[Tensor]], values: Tensor, accumulate: bool):
    places = torch.ops.aten.index(torch.arange(view.numel(), dtype=4).reshape_as(view), indices)
    flat, at, new = view.reshape(-1), places.reshape(-1), values.type_as(view).expand_as(places).reshape(-1)
    return (flat.scatter_add(0, at, new) if accumulate else flat.scatter(0, at, new)).reshape_as(view)

def with_places(base: Tensor, new: Tensor, places: Tensor):
    return base.reshape(-1).scatter(0, places.reshape(-1), new.reshape(-1)).reshape_as(base)
"""


def rewrite_view_writes(module: Any, arguments: Sequence[Any]) -> None:
    """A run on `arguments` shows which reshapes copy. Raises `ExportError` for a write that cannot be kept."""
    flow = read_script(module)
    aliases = Aliases(flow)
    if not aliases.shared_writes():
        return
    copies, unseen = _copying_reshapes(module, arguments, flow)
    aliases = Aliases(flow, copies)
    writes = aliases.shared_writes()
    for write in writes:
        _refuse_what_is_open(write, aliases, unseen)
    _Rewriter(module.forward.graph, flow, aliases, {aliases.root(write.target) for write in writes}).rewrite()


def _copying_reshapes(module: Any, arguments: Sequence[Any], flow: Dataflow) -> tuple[set[Value], set[Value]]:
    """The results of those that copied in a run, and of those that did not run or did not always do the same."""
    aliases = Aliases(flow)
    roots = {aliases.root(write.target) for write in aliases.shared_writes()}
    calls = [call for view, call in aliases.views.items() if call.operator in MAY_COPY and aliases.root(view) in roots]
    values = [value for call in calls for value in (call.node.inputsAt(0), call.node.output())]
    seen = observe(module, arguments, values) if calls else []
    copies, unseen = set(), set()
    for call, sources, results in zip(calls, seen[::2], seen[1::2], strict=True):
        memory = {source.untyped_storage().data_ptr() for source in sources}
        is_shared = {result.untyped_storage().data_ptr() in memory for result in results}
        if is_shared == {False}:
            copies.add(call.results[0])
        elif is_shared != {True}:
            unseen.add(call.results[0])
    return copies, unseen


def _refuse_what_is_open(write: SharedWrite, aliases: Aliases, unseen: set[Value]) -> None:
    call, root = write.call, aliases.root(write.target)
    steps = {step for value in (write.target, *write.readers) for step in _steps(value, aliases)}
    if any(aliases.root(reader) != root for reader in write.readers) or not root.is_tensor:
        why = "that is also read through a list, or as the result of a branch or a loop"
    elif steps & unseen:
        why = "that may or may not be a copy of another"
    elif any(_changes_the_type(aliases.views[step]) for step in steps):
        why = "that is also read as another type"
    elif len(call.written) > 1 or call.written[0] != next(iter(call.arguments.values())):
        why = "that is given as `out` and has other views"
    else:
        return
    name = f"aten::{call.operator}"
    raise ExportError(
        "unsupported_op",
        f"{name} writes in place to a tensor {why}, and the exporter would drop the write.",
        "Compute a new tensor instead of writing to that one, or save the model with torch.export.",
        operators={name: []},
    )


def _steps(value: Value, aliases: Aliases) -> list[Value]:
    return [value, *_steps(aliases.parent(value), aliases)] if value in aliases.views else []


def _changes_the_type(view: Call) -> bool:
    return view.operator in _CHANGES_THE_TYPE or (view.operator == "view" and "dtype" in view.arguments)


def _skips_an_axis(indices: Any) -> bool:
    """The exporter can write through such indices only where it sees the slices that they came with."""
    return any(index.node().mustBeNone() for index in indices.node().inputs())


@functools.cache
def _snippets() -> Any:
    return torch.jit.CompilationUnit(_SNIPPETS)


class _Rewriter:
    """The rewrite of every read and write of the tensors in `roots`."""

    def __init__(self, graph: Any, flow: Dataflow, aliases: Aliases, roots: set[Value]) -> None:
        self._graph, self._calls, self._aliases, self._roots = graph, list(flow.graph.all_calls()), aliases, roots
        values = [*graph.inputs()]
        for call in self._calls:
            values += [*call.node.outputs(), *(value for block in call.node.blocks() for value in block.inputs())]
        self._values = {value_for(value): value for value in values}
        self._replaced: list[Any] = []
        self._updates: list[tuple[Any, Any]] = []

    def rewrite(self) -> None:
        for call in self._calls:
            for block in call.node.blocks():
                self._refresh(block.returnNode())
            if call.results and call.results[0] in self._aliases.views:
                continue
            is_a_write = call.written and call.operator not in RESHAPES_IN_PLACE
            target = self._aliases.itself(call.written[0]) if is_a_write else None
            self._refresh(call.node)
            if target and self._aliases.root(target) in self._roots:
                self._write(call, target)
        self._refresh(self._graph.return_node())
        # The exporter follows a write to a whole tensor out of a branch or a loop. Elsewhere none is needed.
        for root, update in reversed(self._updates):
            if update.owningBlock() is root.node().owningBlock():
                root.replaceAllUsesAfterNodeWith(update, update.inputsAt(1))
                update.destroy()
        views = self._aliases.views
        for call in reversed(self._calls):
            is_replayed = any(result in views and self._aliases.root(result) in self._roots for result in call.results)
            if (is_replayed or call.node in self._replaced) and not call.node.hasUses():
                call.node.destroy()

    def _refresh(self, user: Any) -> None:
        """Give a node views that are made just before it."""
        for position, value in enumerate(map(value_for, list(user.inputs()))):
            if self._aliases.root(value) in self._roots:
                with self._graph.insert_point_guard(user):
                    user.replaceInput(position, self._replay(self._aliases.itself(value), {}))

    def _replay(self, value: Value, made: dict[Value, Any]) -> Any:
        if value in made or value not in self._aliases.views:
            return made.get(value, self._values[value])
        call = self._aliases.views[value]
        kind = call.node.kind().removesuffix("_") if call.operator in RESHAPES_IN_PLACE else call.node.kind()
        source = self._replay(self._aliases.parent(value), made)
        if call.operator in _KEEPS_THE_SHAPE:
            return source
        others = list(call.node.inputs())[1:]
        node = self._graph.insertNode(self._graph.create(kind, [source, *others], len(call.results)))
        for new, old in zip(node.outputs(), call.node.outputs(), strict=True):
            new.setType(old.type())
        return node.outputsAt(call.results.index(value))

    def _write(self, call: Call, view: Value) -> None:
        node, following = call.node, self._graph.create("prim::Constant", [])
        following.insertAfter(node)
        target = node.inputsAt(0)
        with self._graph.insert_point_guard(node):
            node.replaceInput(0, self._insert("cloned", target))
        with self._graph.insert_point_guard(following):
            if call.operator == "copy_":
                new = self._insert("copied", target, node.inputsAt(1))
            elif call.operator == "index_put_" and _skips_an_axis(node.inputsAt(1)):
                new = self._insert("put", target, *list(node.inputs())[1:4])
            else:
                new = self._insert("typed", node.output(), target)
            while view in self._aliases.views:
                view, new = self._put_back(view, new)
            root = self._values[view]
            self._updates.append((root, self._insert("overwritten", root, new).node()))
        following.destroy()
        if not node.hasUses():
            self._replaced.append(node)

    def _put_back(self, view: Value, new: Any) -> tuple[Value, Any]:
        """The tensor that a view was taken from, and its contents once the view holds `new`."""
        call, parent = self._aliases.views[view], self._aliases.parent(view)
        parent = parent if parent.is_tensor else self._aliases.parent(parent)
        arguments, given = call.arguments, list(call.node.inputs())
        is_a_range = call.operator == "slice" and arguments["step"] == 1
        if call.operator in _KEEPS_THE_SHAPE or (
            is_a_range and arguments["start"] in (None, 0) and arguments["end"] in (None, _END)
        ):
            return parent, new
        base = self._replay(parent, {})
        if call.operator.removesuffix("_") in _KEEPS_THE_ORDER:
            return parent, self._insert("reshaped_back", base, new)
        if is_a_range:
            start = self._graph.insertConstant(0) if arguments["start"] is None else given[2]
            return parent, self._insert("with_slice", base, new, given[1], start)
        if call.operator == "select":
            return parent, self._insert("with_selection", base, new, given[1], given[2])
        places = self._replay(view, {parent: self._insert("places_in", base)})
        return parent, self._insert("with_places", base, new, places)

    def _insert(self, snippet: str, *inputs: Any) -> Any:
        return self._graph.insertGraph(getattr(_snippets(), snippet).graph, list(inputs))[0]
