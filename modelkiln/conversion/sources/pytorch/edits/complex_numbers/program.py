"""Hide the complex types of a torch.export program."""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from modelkiln.conversion.sources.pytorch.analysis.program_reader import named_arguments, operator_of
from modelkiln.conversion.sources.pytorch.edits.complex_numbers.twins import OPERATORS, changes_to, twin_of

_aten = torch.ops.aten


def program_as_real(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """The program with real tensors only. It may be the same one, changed."""
    calls = [node for node in _nodes(program) if isinstance(node.target, torch._ops.OpOverload)]
    if not any(_is_complex(node) or _has_a_twin(node) for node in calls):
        return program
    if any(node.target._schema.is_mutable for node in calls):  # A write through `.real` would not reach a twin's input.
        program = program.run_decompositions({})
    nodes = _nodes(program)
    complex_nodes = {node for node in nodes if _is_complex(node)}
    for node in nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            _hide_in_call(node, complex_nodes)
    for node in (node for node in nodes if node.target == _aten.index_put.default):
        _widen_indices(node)
    _store_as_pairs(program, complex_nodes)
    for node in _nodes(program):  # A later export must find nothing left to do.
        if _is_complex(node):
            node.meta["val"] = node.meta["val"].real
    for module in _modules(program):
        module.recompile()
    return program


def _modules(program: torch.export.ExportedProgram) -> list[GraphModule]:
    return [module for module in program.graph_module.modules() if isinstance(module, GraphModule)]


def _nodes(program: torch.export.ExportedProgram) -> list[Any]:
    return [node for module in _modules(program) for node in module.graph.nodes]


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _is_complex(node: Node) -> bool:
    return _is_tensor(node) and node.meta["val"].is_complex()


def _has_a_twin(node: Any) -> bool:
    return node.target.namespace == "aten" and operator_of(node) in OPERATORS


def _hide_in_call(node: Any, complex_nodes: set[Node]) -> None:
    arguments = named_arguments(node.target._schema, node.args, node.kwargs)
    takes_complex = [source in complex_nodes for source in node.all_input_nodes if _is_tensor(source)]
    changes = changes_to(operator_of(node), arguments, takes_complex, node in complex_nodes)

    def as_real(argument: Any) -> Any:
        if not isinstance(argument, complex):
            return argument.to_real() if isinstance(argument, torch.dtype) else argument
        node.target = getattr(node.target, "overloadpacket", node.target)  # Another overload may take the tensor.
        dtype = node.meta["val"].dtype.to_real() if node in complex_nodes else torch.float32
        parts = [_call(node, _aten.scalar_tensor.default, x, dtype=dtype) for x in (argument.real, argument.imag)]
        return _call(node, twin_of(_aten.complex.default), *parts)

    with node.graph.inserting_before(node):
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), as_real)
        if changes.first_input:
            node.update_arg(0, _call(node, changes.first_input, node.args[0]))
    if changes.has_a_twin and _has_a_twin(node):
        node.target = twin_of(node.target)
    if changes.arguments:
        node.args, node.kwargs = tuple((arguments | dict(changes.arguments)).values()), {}
    if changes.makes_complex:
        users = list(node.users)
        with node.graph.inserting_before(node.next):
            made = _call(node, twin_of(_aten.complex.default), node, _call(node, _aten.zeros_like.default, node))
        node.replace_all_uses_with(made, users.__contains__)
        complex_nodes.add(made)


def _widen_indices(node: Any) -> None:
    """A decomposed `istft` adds its frames at int32 indices, which the exporter passes on and ONNX refuses."""

    def widened(index: Node) -> Node:
        is_narrow = index.meta["val"].dtype == torch.int32
        return _call(index, _aten._to_copy.default, index, dtype=torch.int64) if is_narrow else index

    with node.graph.inserting_before(node):
        node.update_arg(1, torch.fx.map_arg(node.args[1], widened))


def _store_as_pairs(program: torch.export.ExportedProgram, complex_nodes: set[Node]) -> None:
    """Give each complex weight a last axis of two real numbers."""
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    inputs = program.graph.find_nodes(op="placeholder")
    for node in (node for node in inputs if node in complex_nodes):
        store = program.state_dict if targets[node.name] in program.state_dict else program.constants
        weight = store[targets[node.name]]
        pairs = torch.view_as_real(weight.detach().resolve_conj()).contiguous()
        store[targets[node.name]] = torch.nn.Parameter(pairs) if isinstance(weight, torch.nn.Parameter) else pairs
        users = list(node.users)
        with program.graph.inserting_after(inputs[-1]):
            made = _call(node, twin_of(_aten.view_as_complex.default), node)
        node.replace_all_uses_with(made, users.__contains__)
        node.meta["val"] = node.meta["val"].fake_mode.from_tensor(pairs, static_shapes=True)


def _call(like: Node, operator: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node. The exporter traces the graph again, which gives it its own type and shape."""
    node = like.graph.call_function(operator, args, kwargs)
    node.meta = dict(like.meta)
    return node
