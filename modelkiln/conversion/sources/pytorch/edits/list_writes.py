"""Carry out a script's writes to a list of known length, some of which the exporter drops."""

from typing import Any

from modelkiln.conversion.sources.pytorch.analysis.script_reader import schema_of

_WRITES = {"aten::append", "aten::insert", "aten::pop", "aten::Delete", "aten::_set_item"}


def resolve_list_writes(graph: Any, value: Any) -> None:
    """Give each reader the elements that the list has by then. It stays as it is if only a run would show those."""
    if value.node().kind() != "prim::ListConstruct":
        return
    users = {use.user for use in value.uses()}
    if not all(_is_known(user, value) for user in users if _is_a_write(user, value)):
        return
    elements, at_top = list(value.node().inputs()), {user: _at_top(user) for user in users}
    for node in list(graph.nodes()):
        for user in [user for user, top in at_top.items() if top is node]:
            del at_top[user]
            if _is_a_write(user, value):
                _write(user, elements)
            elif user.kind() == "aten::__getitem__" and (index := user.inputsAt(1).toIValue()) is not None:
                user.output().replaceAllUsesWith(elements[index])
                user.destroy()
            else:
                now = graph.create("prim::ListConstruct", elements).insertBefore(node).output()
                user.replaceInputWith(value, now.setType(value.type()))


def _is_a_write(node: Any, value: Any) -> bool:
    schema = schema_of(node)
    alias = schema.arguments[0].alias_info if schema and schema.arguments else None
    return alias is not None and alias.is_write and node.inputsAt(0) is value


def _is_known(write: Any, value: Any) -> bool:
    if write.kind() not in _WRITES or write.owningBlock() is not value.node().owningBlock():
        return False
    has_a_place = write.kind() == "aten::append" or write.inputsAt(1).toIValue() is not None
    return has_a_place and (write.kind() == "aten::pop" or not write.hasUses())


def _at_top(node: Any) -> Any:
    """The node of the graph itself that holds this one, or is it."""
    owner = node.owningBlock().owningNode()
    return node if owner is None else _at_top(owner)


def _write(node: Any, elements: list[Any]) -> None:
    kind, given = node.kind(), list(node.inputs())
    if kind == "aten::append":
        elements.append(given[1])
    elif kind == "aten::insert":
        elements.insert(given[1].toIValue(), given[2])
    elif kind == "aten::_set_item":
        elements[given[1].toIValue()] = given[2]
    else:
        removed = elements.pop(given[1].toIValue())
        for result in node.outputs():
            result.replaceAllUsesWith(removed)
    node.destroy()
