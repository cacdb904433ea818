"""Read the graph of a torch.export program as a dataflow."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from modelkiln.conversion.sources.pytorch.analysis.dataflow import Block, Call, Dataflow, Value, values_in


def read_program(program: torch.export.ExportedProgram) -> Dataflow:
    """Updates that a functional graph returns become the writes that they stand for."""
    signature, contents = program.graph_signature, program.state_dict | program.constants
    stored = {
        spec.arg.name: Value(str(spec.target), is_stored=True)
        for spec in signature.input_specs
        if spec.kind != InputKind.USER_INPUT and spec.target in contents
    }
    block, outputs = _block(program.graph_module, "", stored), []
    updates = []
    for spec, output in zip(signature.output_specs, block.outputs, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(output)
        elif (is_an_input := spec.kind == OutputKind.USER_INPUT_MUTATION) or spec.target in contents:
            target = Value(str(spec.target), is_stored=not is_an_input)
            # They all happen at once, so one buffer gets what another held before its own update.
            update = Value(f"the update of {spec.target}")
            block.calls.append(Call("clone", {"self": output}, [update]))
            updates.append(Call("copy_", {"self": target, "src": update}, [], written=[target]))
    inputs = [value for value in block.inputs if not value.is_stored and value.is_tensor]
    graph = Block(inputs, [*block.calls, *updates], outputs)
    return Dataflow(graph, {value: contents[value.name] for value in stored.values()})


def operator_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def named_arguments(schema: torch.FunctionSchema, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name and in the schema's order, with the defaults of those that it leaves out."""
    named = {entry.name: entry.default_value for entry in schema.arguments}
    return named | dict(zip(named, args, strict=False)) | dict(kwargs)


def _block(module: GraphModule, scope: str, stored: Mapping[str, Value]) -> Block:
    def value_for(node: Node) -> Any:
        return stored.get(node.name) or Value(scope + node.name, isinstance(node.meta.get("val"), torch.Tensor))

    calls = []
    for node in (node for node in module.graph.nodes if node.op == "call_function"):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_for)
        schema = getattr(node.target, "_schema", None)
        arguments = named_arguments(schema, args, kwargs) if schema else {str(at): arg for at, arg in enumerate(args)}
        call = Call(operator_of(node), arguments, [value_for(node)], node)
        if schema:
            call.library = schema.name.partition("::")[0]
            call.follow(schema)
        elif call.operator == "getitem":
            call.aliased = values_in(args[0])
        for body in (source for source in node.all_input_nodes if source.op == "get_attr"):
            if isinstance(inner := getattr(module, str(body.target)), GraphModule):
                call.blocks.append(_block(inner, f"{scope}{body.name}.", {}))
        calls.append(call)
    inputs = [value_for(node) for node in module.graph.find_nodes(op="placeholder")]
    outputs = torch.fx.map_arg(module.graph.output_node().args[0], value_for)
    return Block(inputs, calls, list(outputs) if isinstance(outputs, list | tuple) else [outputs])
