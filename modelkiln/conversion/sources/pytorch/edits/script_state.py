"""Make a script take the attributes that it changes as arguments, and return their new contents."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.analysis.script_reader import read_script
from modelkiln.conversion.sources.pytorch.analysis.stale_views import RESHAPES_IN_PLACE
from modelkiln.conversion.sources.pytorch.edits.attribute_values import replace_attributes
from modelkiln.conversion.sources.pytorch.edits.building import all_nodes, insert
from modelkiln.conversion.sources.pytorch.edits.list_writes import resolve_list_writes
from modelkiln.conversion.sources.pytorch.memory import parts
from modelkiln.conversion.sources.pytorch.script_arguments import ScriptArguments, required

_TO_NUMBER = {"BoolType": "Bool", "IntType": "IntImplicit", "FloatType": "FloatImplicit"}


class _Holder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, False


def with_explicit_state(module: Any, arguments: ScriptArguments, forms: Mapping[str, Any]) -> Any:
    """A module whose arguments are tensors: the inputs, and then the parts of each attribute in `forms`.

    It returns the old results and then the new state. It is a new module because a method's schema cannot be changed.
    """
    holder = _holder_of(module, len(arguments.inputs) + len(parts(list(forms.values()))))
    graph = holder.forward.graph
    tensors = iter(list(graph.inputs())[1:])
    given = [  # The graph has constants in place of the arguments that are left at their defaults.
        _built(graph, entry.type, None, tensors) if entry.name in arguments.inputs_of else graph.insertConstant(None)
        for entry in arguments.parameters
    ]
    start = graph.insertConstant(None).node()
    graph.return_node().replaceInput(0, *graph.insertGraph(module.forward.graph, [next(graph.outputs()), *given]))
    nodes = all_nodes(module.forward.graph)
    copies = dict(zip(nodes, all_nodes(graph)[-len(nodes) :], strict=True))
    accesses = {
        copies[call.node]: stored.name
        for call in read_script(module).graph.all_calls()
        if call.operator in ("GetAttr", "SetAttr") and (stored := call.arguments.get("self")) and stored.name in forms
    }
    types = {name: required(node.output().type()) for node, name in accesses.items() if node.outputsSize()}
    with graph.insert_point_guard(start):
        # Writes in place go to copies, since the exporter renames an input that is written.
        own = iter([insert(graph, "clone", tensor) for tensor in tensors])
        before = {name: _built(graph, types[name], form, own) for name, form in forms.items()}
    _simplify_writes(holder)
    after = replace_attributes(graph, accesses, before)
    for name, form in forms.items():
        for part in _taken_apart(graph, after[name], form):
            graph.registerOutput(part)
    graph.makeMultiOutputIntoTuple()
    _bypass_tuples(graph)
    for value in before.values():
        resolve_list_writes(graph, value)
    torch._C._jit_pass_dce(graph)
    return holder


def _holder_of(module: Any, count: int) -> Any:
    """A script that takes so many tensors and returns the module."""
    holder = torch.jit._recursive.create_script_module(_Holder(module), lambda _: [], share_types=False)  # type: ignore[no-untyped-call]
    parameters = ", ".join(f"input_{at}: Tensor" for at in range(count))
    holder.define(f"def forward(self, {parameters}):\n    return self.model\n")
    return holder


def _simplify_writes(module: Any) -> None:
    """The exporter misses the second write of `mean.mul_(a).add_(b)`, and leaves out the cast that copy_ makes."""
    graph = module.forward.graph
    for call in read_script(module).graph.all_calls():
        node, is_in_place = call.node, call.operator.endswith("_") and call.operator not in RESHAPES_IN_PLACE
        if is_in_place and call.written and call.written[0].is_tensor and len(call.results) == 1:
            node.output().replaceAllUsesWith(node.inputsAt(0))
            if call.operator == "copy_" and isinstance(node.inputsAt(1).type(), torch.TensorType):
                with graph.insert_point_guard(node):
                    node.replaceInput(1, insert(graph, "type_as", node.inputsAt(1), node.inputsAt(0)))


def _bypass_tuples(graph: Any) -> None:
    """Take each element from where it was put in. A write to one cannot be followed through its tuple."""
    for node in (node for node in all_nodes(graph) if node.kind() in ("prim::TupleUnpack", "prim::TupleIndex")):
        if (maker := node.inputsAt(0).node()).kind() != "prim::TupleConstruct":
            continue
        elements = list(maker.inputs())
        if node.kind() == "prim::TupleIndex":
            index = node.inputsAt(1).toIValue()
            elements = [] if index is None else [elements[index]]
        for result, element in zip(node.outputs(), elements, strict=False):
            result.replaceAllUsesWith(element)


def _built(graph: Any, kind: Any, form: Any, tensors: Iterator[Any]) -> Any:
    """A value of this type, made of the next tensors. `form` gives the length of each list."""
    kind = required(kind)
    if isinstance(kind, torch.TupleType):
        pairs = zip(kind.elements(), form or [None] * len(kind.elements()), strict=True)
        node = graph.create("prim::TupleConstruct", [_built(graph, *pair, tensors) for pair in pairs])
    elif isinstance(kind, torch.ListType):
        node = graph.create("prim::ListConstruct", [_built(graph, kind.getElementType(), of, tensors) for of in form])
    else:
        return insert(graph, _TO_NUMBER[kind.kind()], next(tensors)) if kind.kind() in _TO_NUMBER else next(tensors)
    return graph.insertNode(node).output().setType(kind)


def _taken_apart(graph: Any, value: Any, form: Any) -> Iterator[Any]:
    kind = value.type()
    if isinstance(kind, torch.ListType):
        elements = [insert(graph, "__getitem__", value, at) for at in range(len(form))]
    elif isinstance(kind, torch.TupleType):
        unpacked = graph.insertNode(graph.create("prim::TupleUnpack", [value], len(form))).outputs()
        elements = [each.setType(own) for each, own in zip(unpacked, kind.elements(), strict=True)]
    else:
        yield value
        return
    for element, inner in zip(elements, form, strict=True):
        yield from _taken_apart(graph, element, inner)
