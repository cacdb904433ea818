"""Change a tensor's type everywhere that it is handed on: through gates, loops, branches and functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar

import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    called_functions,
    edited,
    node_name,
    port,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import BRANCHES, CALLS, SWITCHES, WHILES

_CARRIERS = {"Identity", "Switch", "Enter", "Exit", "Merge", "NextIteration"}


class Typed(Protocol):
    """Anything with an element type and a shape."""

    @property
    def dtype(self) -> Any: ...

    @property
    def shape(self) -> Sequence[int | None] | None: ...


Value = TypeVar("Value", bound=Typed)
Slot = tuple[str, int]  # A node's name and one of its outputs.


@dataclass(frozen=True)
class Retyping(Generic[Value]):
    """A change of type that follows tensors through a graph."""

    graph: Graph
    # Rewrites a node that really uses the tensor, and returns those of its outputs that stand for it too.
    on_use: Callable[[Scope, Node, Value], list[int]]

    def follow(self, scope: Scope, values: dict[Slot, Value]) -> None:
        """Retype every use of these tensors. `values` grows as they are handed on."""
        done: set[Slot] = set()
        while uses := [
            (node.name, position, values[node_name(reference), port(reference)])
            for node in scope.nodes.values()
            for position, reference in enumerate(node.input)
            if not reference.startswith("^")
            and (node_name(reference), port(reference)) in values
            and (node.name, position) not in done
        ]:
            for name, position, value in uses:
                node = scope.nodes[name] = edited(scope.nodes[name])
                node.attr.pop("_read_only_resource_inputs", None)
                node.ClearField("experimental_type")
                carried = self._carry(node, position, value)
                if carried is None:
                    count, carried = len(scope.nodes), self.on_use(scope, node, value)
                    # Its replacement already takes the new type.
                    newest = islice(reversed(scope.nodes.values()), max(len(scope.nodes) - count, 0))
                    added = (other for other in newest if other.name.startswith(f"{name}/retyped/"))
                    done.update(
                        (other.name, at) for other in (scope.nodes[name], *added) for at in range(len(other.input))
                    )
                done.add((name, position))
                values |= {(name, output): value for output in carried}

    def follow_in_function(self, name: str, start: Callable[[Scope], dict[Slot, Value]]) -> dict[int, Value]:
        """Edits a copy of the function. Returns its results that changed type, by position."""
        with self.graph.editing_function(name) as scope:
            values = start(scope)
            self.follow(scope, values)
        function = scope.function
        function.attr.pop("_input_shapes", None)
        for position, argument in enumerate(function.signature.input_arg):
            if (argument.name, 0) in values:
                set_type(argument, values[argument.name, 0])
                function.arg_attr.pop(position, None)
        changed = {}
        for position, result in enumerate(function.signature.output_arg):
            slot = node_name(function.ret[result.name]), port(function.ret[result.name])
            if slot in values:
                changed[position] = values[slot]
                set_type(result, values[slot])
        return changed

    def _carry(self, node: Node, position: int, value: Value) -> list[int] | None:
        """Retypes a node that only hands the tensor on, and returns the outputs that carry it."""
        dtype = tf.as_dtype(value.dtype).as_datatype_enum
        if node.op in _CARRIERS:
            node.attr["T"].type = dtype
            return [0, 1] if node.op in SWITCHES else [0]
        if node.op in ("IdentityN", *WHILES):
            node.attr["T"].list.type[position] = dtype
            if node.op in WHILES:
                self._enter_functions(node, position, value)
                _set_output_shape(node, position, value)
            return [position]
        if node.op not in CALLS | BRANCHES:
            return None
        argument = position if node.op in CALLS else position - 1
        node.attr["Tin"].list.type[argument] = dtype
        results = self._enter_functions(node, argument, value)
        for result in results:
            node.attr["Tout"].list.type[result] = dtype
            _set_output_shape(node, result, value)
        return list(results)

    def _enter_functions(self, caller: Node, position: int, value: Value) -> dict[int, Value]:
        results: dict[int, Value] = {}
        for name in filter(self.graph.functions.__contains__, called_functions(caller)):
            argument = self.graph.functions[name].signature.input_arg[position]
            if argument.type in (tf.resource, tf.variant):
                start = {(argument.name, 0): value}
                results |= self.follow_in_function(name, lambda _scope, start=start: start)  # type: ignore[misc]
        return results


def set_type(argument: Any, value: Typed) -> None:
    argument.type = tf.as_dtype(value.dtype).as_datatype_enum
    argument.ClearField("handle_data")
    argument.ClearField("experimental_full_type")


def _set_output_shape(node: Node, position: int, value: Typed) -> None:
    if "output_shapes" in node.attr:
        for shape in node.attr["output_shapes"].list.shape[position : position + 1]:
            shape.CopyFrom(tf.TensorShape(value.shape).as_proto())
