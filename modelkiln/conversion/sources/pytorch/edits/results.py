"""Make a script return a flat tuple of tensors, which is all that the exporter takes."""

from collections.abc import Iterator
from typing import Any

import torch

_BUILDERS = ("prim::TupleConstruct", "prim::ListConstruct", "prim::DictConstruct")


def flatten_results(graph: Any) -> None:
    """A container stays if its contents are known only when the graph runs, and is refused after the export."""
    if graph.findNode("aten::append") or graph.findNode("aten::_set_item"):
        torch._C._jit_pass_constant_loop_unrolling(graph)  # type: ignore[attr-defined]
        torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]
        for container in [node.output() for node in graph.nodes() if node.kind() in _BUILDERS[1:]]:
            _build_at_once(graph, container)
    leaves = list(_leaves(graph, next(graph.outputs())))
    graph.eraseOutput(0)
    for leaf in leaves:
        graph.registerOutput(leaf)
    graph.makeMultiOutputIntoTuple()


def _build_at_once(graph: Any, container: Any) -> None:
    """Replace a list or a dictionary that is filled step by step with one that is made whole after the last step."""
    maker, is_list = container.node(), container.node().kind() == "prim::ListConstruct"
    given, top = list(maker.inputs()), maker.owningBlock()
    users = [use.user for use in container.uses()]
    if not any(map(_is_a_write, users)) or any(user.owningBlock() is not top for user in users):
        return
    steps = [node for node in graph.nodes() if node in users]
    last = max(at for at, node in enumerate(steps) if _is_a_write(node))
    steps = [node for at, node in enumerate(steps) if at <= last or node.kind() == "aten::__getitem__"]
    keys = {} if is_list else {key.toIValue(): key for key in given[::2]}
    contents = dict(enumerate(given)) if is_list else dict(zip(keys, given[1::2], strict=False))
    reads = []
    for step in steps:
        kind, key = step.kind(), step.inputsAt(1).toIValue() if step.inputsSize() > 1 else None
        key = key + len(contents) if is_list and isinstance(key, int) and key < 0 else key
        if None in contents or step.inputsAt(0) is not container or (_is_a_write(step) and step.hasUses()):
            return
        if kind == "aten::append":
            contents[len(contents)] = step.inputsAt(1)
        elif kind == "aten::_set_item" and key is not None:
            keys[key], contents[key] = step.inputsAt(1), step.inputsAt(2)
        elif kind == "aten::__getitem__" and key in contents:
            reads.append((step.output(), contents[key]))
        else:
            return
    parts = [part for key, value in contents.items() for part in ([value] if is_list else [keys[key], value])]
    whole = graph.create(maker.kind(), parts).insertAfter(steps[last])
    whole.output().setType(container.type())
    for read, value in reversed(reads):
        read.replaceAllUsesWith(value)
    for step in reversed(steps):
        step.destroy()
    container.replaceAllUsesWith(whole.output())


def _is_a_write(node: Any) -> bool:
    return node.kind() in ("aten::append", "aten::_set_item")


def _leaves(graph: Any, value: Any) -> Iterator[Any]:
    node, kind = value.node(), value.type().kind()
    # Any other use of a list or a dictionary may change it.
    if node.kind() in _BUILDERS and (kind == "TupleType" or len(value.uses()) == 1):
        parts = list(node.inputs())
        for part in parts[1::2] if kind == "DictType" else parts:
            yield from _leaves(graph, part)
    elif kind in ("IntType", "FloatType", "BoolType"):
        tensor = graph.create("prim::NumToTensor", [value]).insertBefore(graph.return_node()).output()
        tensor.setType(torch.TensorType.get())
        yield tensor
    elif not node.mustBeNone():
        yield value
