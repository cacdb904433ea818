"""Make a torch.export program take the buffers that it changes, and return their new contents."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import Node
from torch.utils import _pytree as pytree

_aten = torch.ops.aten


def expose_state_in_program(program: torch.export.ExportedProgram, buffers: Sequence[str]) -> list[str]:
    """They follow its other inputs and results. Returns the graph's names for the new inputs."""
    graph, signature = program.graph, program.graph_signature
    output, placeholders = graph.output_node(), {node.name: node for node in graph.find_nodes(op="placeholder")}
    first_call, names = next(node for node in graph.nodes if node.op != "placeholder"), []
    for buffer in buffers:
        spec = next(spec for spec in signature.input_specs if spec.target == buffer)
        given = placeholders[spec.arg.name]
        # Writes in place go to a copy, which the exporter then returns as they have left it.
        own = _call_before(first_call, _aten.clone.default, given)
        given.replace_all_uses_with(own, lambda user, own=own: user is not own)
        next(node for node in graph.nodes if node.op != "placeholder").prepend(given)
        signature.input_specs.remove(spec)
        signature.input_specs.append(InputSpec(InputKind.USER_INPUT, spec.arg, None))
        program.state_dict.pop(buffer, None)
        program.constants.pop(buffer, None)
        _return_contents(program, buffer, own)
        names.append(given.name)
    results: Any = output.args[0]
    for spec_of_result, result in zip(signature.output_specs, results, strict=True):
        if isinstance(result, Node):
            spec_of_result.arg = type(spec_of_result.arg)(result.name)
    _flatten_call(program)
    program.graph_module.recompile()
    return names


def _return_contents(program: torch.export.ExportedProgram, buffer: str, own: Node) -> None:
    """A functional graph returns the buffer's update already, though not to its caller."""
    output, specs = program.graph.output_node(), program.graph_signature.output_specs
    results: list[Any] = list(output.args[0])
    updates = (
        at for at, spec in enumerate(specs) if spec.target == buffer and spec.kind != OutputKind.USER_INPUT_MUTATION
    )
    if (at := next(updates, None)) is not None:
        del specs[at]
        own = _call_before(output, _aten.copy.default, own, results.pop(at))
    specs.append(OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(own.name), None))
    output.args = ((*results, own),)


def _call_before(following: Node, operator: Any, *arguments: Node) -> Node:
    """Add a call whose result has the shape and the type of its first argument."""
    with following.graph.inserting_before(following):
        node = following.graph.call_function(operator, arguments)
    with (like := arguments[0].meta["val"]).fake_mode:
        node.meta["val"] = like.clone()
    return node


def _flatten_call(program: torch.export.ExportedProgram) -> None:
    """Describe its arguments and results as flat tuples, since the containers that held them no longer fit."""
    signature, call = program.graph_signature, program.module_call_graph[0].signature
    assert call is not None
    names = [spec.arg.name for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
    call.forward_arg_names, call.in_spec = names, pytree.tree_structure((tuple(names), {}))
    call.out_spec = pytree.tree_structure((0,) * len(signature.user_outputs))
