"""Replace a script's reads and writes of attributes with values that pass through its branches and loops."""

from collections.abc import Mapping
from typing import Any

from modelkiln.conversion.sources.pytorch.edits.building import all_nodes
from modelkiln.conversion.sources.pytorch.state.refusals import may_be_none

_Values = dict[str, Any]  # For each attribute, the value of the graph that it is bound to.


def replace_attributes(graph: Any, accesses: Mapping[Any, str], before: _Values) -> _Values:
    """The attributes' values at the end of the graph. `accesses` has the attribute that each node reads or sets."""
    return _Replacer(accesses, {name: value.type() for name, value in before.items()}).block(graph, dict(before))


class _Replacer:
    def __init__(self, accesses: Mapping[Any, str], types: Mapping[str, Any]) -> None:
        self._reads = {node: name for node, name in accesses.items() if node.kind() != "prim::SetAttr"}
        self._writes = {node: name for node, name in accesses.items() if node not in self._reads}
        self._types = types

    def block(self, block: Any, current: _Values) -> _Values:
        """`current` has the values before the block, and is changed to those after it."""
        for node in list(block.nodes()):
            if node in self._reads:
                _read(node.output(), current[self._reads[node]])
            elif name := self._writes.pop(node, None):
                if node.inputsAt(1).type().kind() in ("NoneType", "OptionalType"):
                    raise may_be_none(name)
                current[name] = node.inputsAt(1)
                node.destroy()
            elif node.kind() == "prim::If":
                self._branch(node, current)
            elif node.kind() == "prim::Loop":
                self._loop(node, current)
        return current

    def _branch(self, node: Any, current: _Values) -> None:
        bodies = list(node.blocks())
        ends = [self.block(body, dict(current)) for body in bodies]
        for name in [name for name in current if any(end[name] is not current[name] for end in ends)]:
            for body, end in zip(bodies, ends, strict=True):
                body.registerOutput(end[name])
            current[name] = node.addOutput().setType(self._types[name])

    def _loop(self, node: Any, current: _Values) -> None:
        (body,) = node.blocks()
        writes = (inner for inner in all_nodes(body) if inner in self._writes)
        carried = dict.fromkeys(self._writes[inner] for inner in writes if not self._stores_itself(inner))
        start = {name: body.addInputToBlock().setType(self._types[name]) for name in carried}
        end = self.block(body, current | start)
        for name in carried:
            node.addInput(current[name])
            body.registerOutput(end[name])
            current[name] = node.addOutput().setType(self._types[name])

    def _stores_itself(self, write: Any) -> bool:
        """Whether it sets an attribute to the tensor that it has, as `self.total += x` does."""
        return self._reads.get(write.inputsAt(1).node()) == self._writes[write]


def _read(result: Any, value: Any) -> None:
    """An optional attribute is never None from here on, so the casts that follow a test of that go too."""
    for cast in [use.user for use in result.uses() if use.user.kind() == "prim::unchecked_cast"]:
        cast.output().replaceAllUsesWith(value)
    result.replaceAllUsesWith(value)
