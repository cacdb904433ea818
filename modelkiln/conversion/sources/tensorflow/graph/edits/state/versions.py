"""Replace a variable with the series of values that it holds in one run, inside branches and loops too."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.sources.tensorflow.graph.edits.freezing import use_value
from modelkiln.conversion.sources.tensorflow.graph.edits.retyping import Retyping, Slot, Typed, set_type
from modelkiln.conversion.sources.tensorflow.graph.edits.state.formulas import formula_of
from modelkiln.conversion.sources.tensorflow.graph.edits.state.ordering import in_order
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import stateful_model
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    control_inputs,
    edited,
    make_node,
    node_name,
    port,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import BRANCHES, GATES, WHILES
from modelkiln.conversion.sources.tensorflow.graph.structure.splicing import splice
from modelkiln.conversion.sources.tensorflow.graph.structure.variable_uses import Use, VariableUses, argument_of


@dataclass(frozen=True)
class Versions:
    """The rewrite of one variable's reads and writes. Every node keeps its name and its place in the order."""

    graph: Graph
    variable: str  # As a refusal names it.
    dtype: Any
    shape: list[int | None]
    is_resource: bool

    def thread(self, scope: Scope, handle: str, first: str, fetched: Collection[str] = ()) -> str:
        """Give each use of `handle` the value of its moment, beginning with `first`. Returns the last value."""
        uses = VariableUses(self.graph, scope, fetched).of(handle, is_resource=self.is_resource)
        if gates := [use for use in uses if use.writes and scope.nodes[use.node].op in GATES]:
            raise self._refusal(f"It is written inside a TensorFlow 1 branch or loop, behind {gates[0].node}.")
        writes, reads = in_order(scope, self.variable, uses, fetched)
        values = [first]
        for write in writes:
            values.append(f"{write.node}:{self._new_output(scope.nodes[write.node], write.position)}")
        for read, turn in reads.items():
            self._read(scope, read, handle, values[turn])
        for write, old in zip(writes, values, strict=False):
            self._write(scope, write, handle, old)
        return values[-1]

    @property
    def _type(self) -> int:
        return int(tf.as_dtype(self.dtype).as_datatype_enum)

    @staticmethod
    def _new_output(writer: Node, position: int) -> int:
        return len(writer.attr["Tout"].list.type) if writer.op in BRANCHES else position

    def _read(self, scope: Scope, use: Use, handle: str, value: str) -> None:
        copy = make_node(f"{use.node}/variable_{use.position}", "Identity", [value], T=self._type)
        scope.nodes[copy.name] = copy
        _give(scope, use, handle, copy.name)
        if self.is_resource:
            Retyping(self.graph, use_value).follow(scope, {(copy.name, 0): self})

    def _write(self, scope: Scope, use: Use, handle: str, old: str) -> None:
        node = _give(scope, use, handle, old)
        if node.op in BRANCHES | WHILES:
            self._write_inside(node, use.position)
            return
        if (found := formula_of(node, self._type)) is None:
            raise self._refusal(f"ONNX has no equivalent of {node.op}, which writes it at {node.name}.")
        formula, types = found
        operands = list(zip(node.input, map(tf.as_dtype, [self._type, *types]), strict=False))
        splice(scope, node, lambda *tensors: tf.identity(formula(*tensors)), operands)
        scope.nodes[node.name].input.extend(control_inputs(node))

    def _write_inside(self, node: Node, position: int) -> None:
        """Make a loop carry the value in the handle's place, or a branch take it there and give it as a new result."""
        shapes, shape = node.attr["output_shapes"].list.shape, tf.TensorShape(self.shape).as_proto()
        if node.op in WHILES:
            node.attr["T"].list.type[position] = self._type
            for stated in shapes[position : position + 1]:
                stated.CopyFrom(shape)
        else:
            node.attr["Tin"].list.type[position - 1] = self._type
            if len(shapes) == len(node.attr["Tout"].list.type):
                shapes.append(shape)
            node.attr["Tout"].list.type.append(self._type)
        node.attr.pop("_read_only_resource_inputs", None)
        node.ClearField("experimental_type")
        for role, value in sorted(node.attr.items()):
            for called in (each for each in (value.func, *value.list.func) if each.name):
                called.name = self._own_copy(called.name)
                self._thread_function(called.name, node, position, role)

    def _own_copy(self, name: str) -> str:
        """Copy a function, since other nodes may call it too."""
        function = FunctionDef()
        function.CopyFrom(self.graph.functions[name])
        while function.signature.name in self.graph.functions:
            function.signature.name += "_"
        self.graph.functions[function.signature.name] = function
        return str(function.signature.name)

    def _thread_function(self, name: str, caller: Node, position: int, role: str) -> None:
        with self.graph.editing_function(name) as scope:
            function = scope.function
            argument, results = argument_of(function, caller, position), function.signature.output_arg
            first = f"{argument.name}/first_value"
            last = self.thread(scope, argument.name, first)
            if role == "cond" and last != first:
                raise self._refusal(f"It is written in the condition of the loop {caller.name}.")
            handles: dict[Slot, Typed] = {(argument.name, 0): self}
            Retyping(self.graph, use_value).follow(scope, handles)
            scope.nodes[first] = make_node(first, "Identity", [argument.name], T=self._type)
            set_type(argument, self)
            function.attr.pop("_input_shapes", None)
            function.arg_attr.pop(position - (caller.op in BRANCHES), None)
            if role != "cond":
                result = results[position] if role == "body" else results.add(name=f"written_{len(results)}")
                end = make_node(f"{argument.name}/last_value", "Identity", [last], T=self._type)
                scope.nodes[end.name] = end
                function.ret[result.name] = end.name
                set_type(result, self)
            if any((node_name(reference), port(reference)) in handles for reference in function.ret.values()):
                raise self._refusal(f"{caller.name} gives the variable itself as a result.")

    def _refusal(self, why: str) -> ModelkilnError:
        hint = "Compute the new value as a tensor, assign it once outside any branch or loop, and save the model again."
        return stateful_model([self.variable], why, hint)


def _give(scope: Scope, use: Use, handle: str, value: str) -> Node:
    """Make a node take a value for the variable. It still waits for its old input, which may order other variables."""
    node = scope.nodes[use.node] = edited(scope.nodes[use.node])
    if (source := node_name(node.input[use.position])) != handle:
        node.input.append(f"^{source}")
    node.input[use.position] = value
    return node
