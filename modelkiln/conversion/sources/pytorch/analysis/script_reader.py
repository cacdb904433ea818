"""Read the inlined graph of a TorchScript module as a dataflow."""

import functools
import re
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.analysis.dataflow import Block, Call, Dataflow, Value, values_in

CONSTANT = "the constant "  # How the name of a tensor that the graph itself holds begins.

# Their results hold or are their arguments, and they have no schema that says so.
_CONTAINERS = {
    *("DictConstruct", "ListConstruct", "ListUnpack", "TupleConstruct", "TupleIndex", "TupleSlice", "TupleUnpack"),
    *("unchecked_cast", "unchecked_unwrap_optional"),
}
_CALL_STACK = re.compile(r"[^\n]+\(\d+\): \S+\n")
_AUTHORS_CODE = re.compile(r' *File "(?!code/|")')
_parse_schema = functools.cache(torch._C.parse_schema)


def read_script(module: Any) -> Dataflow:
    graph = module.forward.graph
    reader = _Reader(module, next(graph.inputs()))
    block = reader.block(graph)
    return Dataflow(Block(block.inputs[1:], block.calls, block.outputs), reader.stored)


def is_traced(node: Any) -> bool:
    """A traced operator has a call stack for its source, where a scripted one quotes its code."""
    return node.kind().startswith("aten::") and bool(_CALL_STACK.match(node.sourceRange()))


def is_compiled(node: Any) -> bool:
    """Whether it quotes its author's code. In a file without sources, every node quotes the code that was saved."""
    return bool(_AUTHORS_CODE.match(node.sourceRange()))


def schema_of(node: Any) -> torch.FunctionSchema | None:
    text = node.schema()
    return None if text == "(no schema)" else _parse_schema(text)


def value_for(value: Any) -> Value:
    return Value(str(value.unique()), isinstance(value.type(), torch.TensorType))


class _Reader:
    def __init__(self, module: Any, own_value: Any) -> None:
        self.stored: dict[Value, Any] = {}
        self._objects = {own_value.unique(): ("", module._c)}  # The modules, each with its path.

    def block(self, block: Any) -> Block:
        calls = [self._call(node) for node in block.nodes() if node.kind() != "prim::Constant" or _is_tensor(node)]
        return Block(list(map(value_for, block.inputs())), calls, list(map(_argument, block.outputs())))

    def _call(self, node: Any) -> Call:
        operator, results = node.kind().partition("::")[2], list(map(value_for, node.outputs()))
        given, schema = list(map(_argument, node.inputs())), schema_of(node)
        if operator == "Constant":
            stored = self._store(CONSTANT + node.output().debugName(), node.output().toIValue())
            return Call("GetAttr", {"self": stored}, results, node, aliased=[stored], library="prim")
        if operator in ("GetAttr", "SetAttr") and node.inputsAt(0).unique() in self._objects:
            return self._attribute(operator, node, given, results)
        names = [entry.name for entry in schema.arguments] if schema else []
        names += map(str, range(len(names), len(given)))
        call = Call(operator, dict(zip(names, given, strict=False)), results, node)
        call.library = node.kind().partition("::")[0]
        call.blocks = [self.block(inner) for inner in node.blocks()]
        if operator in _CONTAINERS or operator == "GetAttr":
            call.aliased = values_in(given)
        elif operator == "SetAttr":
            call.written = values_in(given[0])
        elif schema:
            call.follow(schema)
        return call

    def _attribute(self, operator: str, node: Any, given: list[Any], results: list[Value]) -> Call:
        prefix, owner = self._objects[node.inputsAt(0).unique()]
        name = node.s("name")
        content = owner.getattr(name)
        stored = self._store(prefix + name, content)
        if operator == "SetAttr":
            return Call(operator, {"self": stored, "value": given[1]}, [], node, library="prim")
        if isinstance(content, torch._C.ScriptModule):
            self._objects[node.output().unique()] = (f"{prefix}{name}.", content)
        return Call(operator, {"self": stored}, results, node, aliased=[stored], library="prim")

    def _store(self, name: str, content: Any) -> Value:
        stored = Value(name, isinstance(content, torch.Tensor), is_stored=True)
        self.stored[stored] = content
        return stored


def _is_tensor(constant: Any) -> bool:
    return isinstance(constant.output().type(), torch.TensorType)


def _argument(value: Any) -> Any:
    node = value.node()
    if isinstance(value.type(), torch._C.NoneType):
        return None
    is_plain = node.kind() == "prim::Constant" and not _is_tensor(node) and value.type().kind() != "FunctionType"
    return value.toIValue() if is_plain else value_for(value)
