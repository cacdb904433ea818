"""Find the branches of a script that go the same way on every input of the same ranks and types.

PyTorch's own layers are full of them: checks of arguments, optional masks, and the choice of a fused kernel.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any

from modelkiln.conversion.sources.pytorch.analysis.script_reader import schema_of

_READS_STRUCTURE = {
    *("aten::__is__", "aten::__isnot__", "aten::dim", "aten::is_complex", "aten::is_floating_point", "aten::len"),
    *("prim::device", "prim::dtype", "prim::is_cpu", "prim::is_cuda", "prim::is_nested", "prim::is_quantized"),
    *("prim::is_sparse", "prim::isinstance", "prim::layout", "prim::requires_grad"),
}
_KEEPS_STRUCTURE = {
    *("aten::size", "prim::ListConstruct", "prim::TupleConstruct", "prim::TupleUnpack", "prim::unchecked_cast"),
}
_SIMPLE_TYPES = {"BoolType", "FloatType", "IntType", "NumberType", "StringType", "TensorType"}
_MUTABLE_TYPES = {"DictType", "ListType"}


class _Varies(IntEnum):
    """How much of a value may differ from one call to the next."""

    NOTHING = 0
    CONTENTS = 1
    STRUCTURE = 2  # A container's length too, or whether it is None.


def fixed_branches(graph: Any, outcomes: Mapping[Any, list[bool]]) -> dict[Any, bool]:
    """The condition of each such `prim::If`. `outcomes` has the values that each one's condition took in one run.

    A branch that only raises an error is never taken, since an ONNX model cannot raise one.
    """
    walk = _Walk(graph, outcomes)
    while True:  # A write reaches back to the earlier readers of a list, and a loop to its own start.
        before, walk.fixed = dict(walk.varies), {}
        walk.block(graph, is_conditional=False)
        if walk.varies == before:
            return walk.fixed


class _Walk:
    def __init__(self, graph: Any, outcomes: Mapping[Any, list[bool]]) -> None:
        self.varies = defaultdict[Any, _Varies](lambda: _Varies.NOTHING)
        self.fixed: dict[Any, bool] = {}
        self._outcomes, self._has_untraced_write = outcomes, False
        self._set_attributes = {node.s("name") for node in graph.findAllNodes("prim::SetAttr")}
        self._raise(list(graph.inputs())[1:], _Varies.CONTENTS)

    def block(self, block: Any, is_conditional: bool) -> None:
        for node in block.nodes():
            if node.kind() == "prim::If":
                self._branch(node, is_conditional)
            elif bodies := list(node.blocks()):
                self._enter(node, bodies)
            else:
                self._note_write(node, is_conditional)
                self._raise(node.outputs(), self._of_results(node))

    def _raise(self, values: Iterable[Any], varies: _Varies) -> None:
        for value in values:
            kind = value.type().kind()
            is_unknown = self._has_untraced_write and kind in _MUTABLE_TYPES
            least = _Varies.STRUCTURE if is_unknown else _Varies(kind == "TensorType")
            most = _Varies.CONTENTS if kind in _SIMPLE_TYPES else _Varies.STRUCTURE
            self.varies[value] = min(max(self.varies[value], varies, least), most)

    def _of_inputs(self, node: Any) -> _Varies:
        return max((self.varies[value] for value in node.inputs()), default=_Varies.NOTHING)

    def _of_results(self, node: Any) -> _Varies:
        kind, given = node.kind(), self._of_inputs(node)
        if kind == "prim::GetAttr" and node.s("name") in self._set_attributes:
            return _Varies.STRUCTURE
        is_a_size = kind == "aten::len" and node.inputsAt(0).type().kind() in _SIMPLE_TYPES
        if kind in _READS_STRUCTURE and not is_a_size:
            return _Varies.CONTENTS if given == _Varies.STRUCTURE else _Varies.NOTHING
        return given if kind in _KEEPS_STRUCTURE or not given else _Varies.STRUCTURE

    def _note_write(self, node: Any, is_conditional: bool) -> None:
        schema = schema_of(node)
        alias = schema.arguments[0].alias_info if schema and schema.arguments else None
        if alias is None or not alias.is_write or node.inputsAt(0).type().kind() not in _MUTABLE_TYPES:
            return
        target = node.inputsAt(0)
        is_plain = not is_conditional and (node.kind() == "aten::append" or not self._of_inputs(node))
        self._raise([target], self._of_inputs(node) if is_plain else _Varies.STRUCTURE)
        if self.varies[target] and not target.node().kind().endswith("Construct"):
            self._has_untraced_write = True  # Any other list may be the same one.
            self.varies[node] = _Varies.STRUCTURE  # This asks for another walk.

    def _branch(self, node: Any, is_conditional: bool) -> None:
        bodies, seen = dict(zip((True, False), node.blocks(), strict=True)), set(self._outcomes[node])
        possible = {way for way, body in bodies.items() if not body.findNode("prim::RaiseException", False)}
        ways = seen if len(seen) == 1 and not self.varies[node.input()] else possible
        if len(ways) != 1:
            self._enter(node, list(bodies.values()))
            return
        self.fixed[node] = way = next(iter(ways))
        self.block(bodies[way], is_conditional)
        for result, value in zip(node.outputs(), bodies[way].outputs(), strict=True):
            self._raise([result], self.varies[value])

    def _enter(self, node: Any, bodies: list[Any]) -> None:
        for body in bodies:
            self._raise(body.inputs(), _Varies.STRUCTURE)
            self.block(body, is_conditional=True)
        self._raise(node.outputs(), _Varies.STRUCTURE)
