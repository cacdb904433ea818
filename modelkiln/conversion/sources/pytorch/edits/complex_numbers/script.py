"""Hide the complex types of a TorchScript module."""

from collections.abc import Sequence
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.analysis.dataflow import Call
from modelkiln.conversion.sources.pytorch.analysis.script_reader import read_script
from modelkiln.conversion.sources.pytorch.edits.complex_numbers.twins import OPERATORS, changes_to, twin_of
from modelkiln.conversion.sources.pytorch.edits.probe import observe

_aten = torch.ops.aten
_FLOAT32, _FLOAT64 = 6, 7  # TorchScript's numbers for types.
_PART_TYPES = {9: _FLOAT32, 10: _FLOAT64}


def script_as_real(module: Any, arguments: Sequence[Any]) -> None:
    """Rewrite a TorchScript module's graph. `arguments` are those of one call that runs."""
    graph = module.forward.graph
    if not any(graph.findNode(f"aten::{name}") for name in OPERATORS):
        return
    types = _complex_types(module, arguments)
    flow = read_script(module)
    for call in list(flow.graph.all_calls()):
        node = call.node
        with graph.insert_point_guard(node):
            if call.operator == "GetAttr" and node.output() in types:
                _replace(node, _constant(graph, flow.stored[call.arguments["self"]]), types)
            elif call.operator == "is_complex":
                _replace(node, graph.insertConstant(node.input() in types), types)
            elif node.kind().startswith("aten::"):
                _hide_in_call(graph, call, types)
    torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]


def _complex_types(module: Any, arguments: Sequence[Any]) -> dict[Any, int]:
    """The type of the parts of each tensor that is complex in a run, since a loaded graph states no types."""
    graph, questions = module.forward.graph, {}
    results = (value for call in read_script(module).graph.all_calls() for value in call.node.outputs())
    for value in [value for value in results if isinstance(value.type(), torch.TensorType)]:
        question = graph.create("prim::dtype", [value])
        question.output().setType(torch.IntType.get())
        questions[value] = question.insertAfter(value.node()).output()
    answers = observe(module, arguments, list(questions.values()))
    for question in questions.values():
        question.node().destroy()
    return {
        value: _PART_TYPES[code]
        for value, codes in zip(questions, answers, strict=True)
        for code in _PART_TYPES.keys() & codes
    }


def _hide_in_call(graph: Any, call: Call, types: dict[Any, int]) -> None:
    node, result = call.node, next(iter(call.node.outputs()), None)
    takes_complex = [value in types for value in node.inputs() if isinstance(value.type(), torch.TensorType)]
    changes = changes_to(call.operator, call.arguments, takes_complex, result in types)
    schema = torch._C.parse_schema(node.schema()) if changes.has_a_twin else None
    for position, (name, value) in enumerate(zip(call.arguments, list(node.inputs()), strict=False)):
        if name in changes.arguments:
            node.replaceInput(position, graph.insertConstant(changes.arguments[name]))
        elif name == "dtype" and value.toIValue() in _PART_TYPES:
            node.replaceInput(position, graph.insertConstant(_PART_TYPES[value.toIValue()]))
        elif isinstance(value.type(), torch.ComplexType) and value.toIValue() is not None:
            dtype = torch.complex128 if types.get(result) == _FLOAT64 else torch.complex64
            node.replaceInput(position, _constant(graph, torch.tensor(value.toIValue(), dtype=dtype)))
    if changes.first_input:
        node.replaceInput(0, _insert(graph, changes.first_input, node.inputsAt(0)))
    if schema:
        twin = twin_of(getattr(getattr(_aten, call.operator), schema.overload_name or "default"))
        _replace(node, _insert(graph, twin, *node.inputs()), types)
    elif changes.makes_complex:
        real = _insert(graph, node.kind(), *node.inputs())
        zeros = graph.insert("aten::zeros_like", [real])
        _replace(node, _insert(graph, twin_of(_aten.complex.default), real, zeros), types)


def _constant(graph: Any, content: torch.Tensor) -> Any:
    parts = (graph.insertConstant(part.detach().clone()) for part in (content.real, content.imag))
    return _insert(graph, twin_of(_aten.complex.default), *parts)


def _insert(graph: Any, operator: Any, *inputs: Any) -> Any:
    kind = operator if isinstance(operator, str) else operator._schema.name
    return graph.insertNode(graph.create(kind, list(inputs))).output()


def _replace(node: Any, new: Any, types: dict[Any, int]) -> None:
    if node.output() in types:
        types[new] = types.pop(node.output())
    node.output().replaceAllUsesWith(new)
    node.destroy()
