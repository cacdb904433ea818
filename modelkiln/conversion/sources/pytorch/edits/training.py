"""Put a graph in eval mode, by changing the arguments that tracing or exporting has wired into it."""

import operator
from typing import Any

import torch
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node

from modelkiln.conversion.sources.pytorch.analysis.program_reader import read_program
from modelkiln.conversion.sources.pytorch.analysis.script_reader import read_script
from modelkiln.conversion.sources.pytorch.analysis.training import (
    Switches,
    TrainingCall,
    lowered_dropouts,
    training_calls,
)


def fold_attributes(module: Any, is_training: bool | None) -> None:
    """Make constants of the numbers and flags that a module never sets, and drop the branches that they rule out.

    Each `training` flag becomes `is_training`, or stays as saved if that is None.
    """
    flow, graph = read_script(module), module.forward.graph
    changing = {call.arguments.get("self") for call in flow.graph.all_calls() if call.operator == "SetAttr"}
    for call in (call for call in flow.graph.all_calls() if call.operator == "GetAttr"):
        attribute = call.arguments.get("self")
        content = flow.stored.get(attribute) if attribute and attribute not in changing else None
        if isinstance(content, bool | int | float) and call.node.output().type().kind() != "OptionalType":
            if call.node.s("name") == "training" and is_training is not None:
                content = is_training
            with graph.insert_point_guard(call.node):
                call.node.output().replaceAllUsesWith(graph.insertConstant(content))
    torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]


def switch_off_in_script(module: Any, switches: Switches) -> None:
    graph = module.forward.graph
    for found in (each for each in training_calls(read_script(module)) if each.is_switched_by(switches)):
        with graph.insert_point_guard(found.call.node):
            position = list(found.call.arguments).index(found.argument)
            found.call.node.replaceInput(position, graph.insertConstant(found.in_eval_mode))


def switch_off_in_program(program: torch.export.ExportedProgram, switches: Switches) -> None:
    flow = read_program(program)
    updates: set[Node] = set()
    for found in (each for each in training_calls(flow) if each.is_switched_by(switches)):
        updates |= _switch_off(found)
    for dropout in lowered_dropouts(flow) if switches.noise else ():
        dropout.result.replace_all_uses_with(dropout.source)
        _erase_if_unused(dropout.result)
    _bypass_idle_dropout(program)
    _drop_updates(program, updates)
    for module in (part for part in program.graph_module.modules() if isinstance(part, GraphModule)):
        module.recompile()


def _switch_off(found: TrainingCall) -> set[Node]:
    """Change one node. Returns the nodes that have its updated running statistics."""
    node, position = found.call.node, list(found.call.arguments).index(found.argument)
    if position < len(node.args):
        node.update_arg(position, found.in_eval_mode)
    else:
        node.update_kwarg(found.argument, found.in_eval_mode)
    parts = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    return {part for at, part in parts.items() if at >= 3} if found.uses_statistics else set()


def _bypass_idle_dropout(program: torch.export.ExportedProgram) -> None:
    """In eval mode it returns its very input. The exporter makes a copy of that, which a later write would miss."""
    for call in read_program(program).graph.all_calls():
        if call.operator.removesuffix("_").endswith("dropout") and call.aliased and not call.arguments["train"]:
            call.node.replace_all_uses_with(call.node.args[0])
            _erase_if_unused(call.node)


def _drop_updates(program: torch.export.ExportedProgram, updates: set[Node]) -> None:
    """Stop a functional graph from returning new contents for the buffers that these nodes update."""
    for node in program.graph.nodes:
        if not updates.isdisjoint(node.all_input_nodes):
            updates.add(node)
    output, specs = program.graph.output_node(), program.graph_signature.output_specs
    results: Any = output.args[0]
    kept = [
        (spec, result)
        for spec, result in zip(specs, results, strict=True)
        if spec.kind != OutputKind.BUFFER_MUTATION or result not in updates
    ]
    output.args = (tuple(result for _, result in kept),)
    for spec, result in kept:
        if isinstance(result, Node):
            spec.arg.name = result.name
    specs[:] = [spec for spec, _ in kept]


def _erase_if_unused(node: Node) -> None:
    """Erase it and what only it used. PyTorch's own pass keeps random operators, for their effect on the seed."""
    if node.users or node.op != "call_function" or node._erased:
        return
    sources = node.all_input_nodes
    node.graph.erase_node(node)
    for source in sources:
        _erase_if_unused(source)
