"""Hide the complex types of a TorchScript module."""

from collections.abc import Sequence
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.analysis.dataflow import Call, Dataflow
from modelkiln.conversion.sources.pytorch.analysis.script_reader import read_script, schema_of
from modelkiln.conversion.sources.pytorch.edits.building import insert, insert_node, is_tensor, replace
from modelkiln.conversion.sources.pytorch.edits.complex_numbers.twins import OPAQUE, OPERATORS, changes_to, twin_of
from modelkiln.conversion.sources.pytorch.edits.probe import observe

_aten = torch.ops.aten
_FLOAT32, _FLOAT64 = 6, 7  # TorchScript's numbers for types.
_PART_TYPES = {9: _FLOAT32, 10: _FLOAT64}


def script_as_real(module: Any, arguments: Sequence[Any]) -> None:
    """Rewrite a TorchScript module's graph. `arguments` are those of one call that runs."""
    flow = read_script(module)
    if not _may_be_complex(flow):
        return
    calls = list(flow.graph.all_calls())
    results = [value for call in calls for value in call.node.outputs() if is_tensor(value)]
    codes = _ask(module, arguments, "prim::dtype", results)
    types = {value: _PART_TYPES[code] for value, code in codes.items() if code in _PART_TYPES}
    signals = [call.node.inputsAt(0) for call in calls if call.operator in OPERATORS]
    ranks = _ask(module, arguments, "aten::dim", [value for value in signals if value in codes])
    rewriter = _Rewriter(module.forward.graph, flow, types, ranks)
    for call in calls:
        rewriter.rewrite(call)
    torch._C._jit_pass_constant_propagation_immutable_types(module.forward.graph)  # type: ignore[attr-defined]


def _may_be_complex(flow: Dataflow) -> bool:
    return any(isinstance(content, torch.Tensor) and content.is_complex() for content in flow.stored.values()) or any(
        call.operator in OPERATORS
        or call.arguments.get("dtype") in tuple(_PART_TYPES)
        or any(isinstance(argument, complex) for argument in call.arguments.values())
        for call in flow.graph.all_calls()
    )


def _ask(module: Any, arguments: Sequence[Any], question: str, values: Sequence[Any]) -> dict[Any, int]:
    """A number about each tensor that has one such number throughout a run. A loaded graph states no types."""
    graph = module.forward.graph
    nodes = {value: graph.create(question, [value]).insertAfter(value.node()) for value in dict.fromkeys(values)}
    asked = [node.output().setType(torch.IntType.get()) for node in nodes.values()]
    answers = observe(module, arguments, asked) if asked else []
    for node in nodes.values():
        node.destroy()
    return {value: seen[0] for value, seen in zip(nodes, answers, strict=True) if len(set(seen)) == 1}


class _Rewriter:
    """The rewrite of one graph. `types` has the type of each complex tensor's parts."""

    def __init__(self, graph: Any, flow: Dataflow, types: dict[Any, int], ranks: dict[Any, int]) -> None:
        self._graph, self._stored, self._types, self._ranks = graph, flow.stored, types, ranks

    def rewrite(self, call: Call) -> None:
        node = call.node
        with self._graph.insert_point_guard(node):
            if call.operator == "GetAttr" and node.output() in self._types:
                self._replace(node, self._constant(self._stored[call.arguments["self"]]))
            elif call.operator == "is_complex":
                self._replace(node, self._graph.insertConstant(node.input() in self._types))
            elif node.kind().startswith("aten::") and node.outputsSize():
                self._hide_in_call(call)

    def _hide_in_call(self, call: Call) -> None:
        graph, node, schema = self._graph, call.node, schema_of(call.node)
        part_type = self._types.get(node.outputsAt(0))
        takes_complex = [value in self._types for value in node.inputs() if is_tensor(value)]
        changes = changes_to(call.operator, call.arguments, takes_complex, part_type is not None)
        for position, (name, argument) in enumerate(call.arguments.items()):
            if name in changes.arguments:
                node.replaceInput(position, graph.insertConstant(changes.arguments[name]))
            elif name == "dtype" and argument in _PART_TYPES:
                node.replaceInput(position, graph.insertConstant(_PART_TYPES[argument]))
            elif isinstance(argument, complex) and takes_complex:
                dtype = torch.complex128 if part_type == _FLOAT64 else torch.complex64
                node.replaceInput(position, self._constant(torch.tensor(argument, dtype=dtype)))
        if changes.first_input:
            node.replaceInput(0, self._call(changes.first_input, node.inputsAt(0)))
        if changes.has_a_twin and schema and takes_complex:
            overload = getattr(getattr(_aten, call.operator), schema.overload_name or "default")
            self._replace(node, self._call(twin_of(overload), *node.inputs()))
        elif changes.makes_complex:
            (real,) = insert_node(graph, node.kind(), list(node.inputs()), 1)
            self._replace(node, self._call(twin_of(_aten.complex.default), real, insert(graph, "zeros_like", real)))

    def _constant(self, content: torch.Tensor) -> Any:
        parts = (self._graph.insertConstant(part.detach().clone()) for part in (content.real, content.imag))
        return self._call(twin_of(_aten.complex.default), *parts)

    def _call(self, overload: Any, first: Any, *others: Any) -> Any:
        graph = self._graph
        (hidden,) = insert_node(graph, OPAQUE.name(), [first, self._ranks.get(first), insert(graph, "rand", [1])], 1)
        return insert_node(graph, overload._schema.name, [hidden, *others], 1)[0]

    def _replace(self, node: Any, new: Any) -> None:
        for facts in (self._types, self._ranks):
            if node.output() in facts:
                facts[new] = facts.pop(node.output())
        replace(node, new)
