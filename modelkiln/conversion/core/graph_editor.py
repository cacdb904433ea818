"""Add nodes and constants to a graph, under names that nothing else has."""

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.tensors import Array

Operand = ir.Value | Array | list[int]


class GraphEditor:
    """A maker of nodes and constants for one model. Their names say which rewrite they serve."""

    def __init__(self, model: ir.Model, purpose: str) -> None:
        self._model = model
        taken = {value.name for graph in model.graphs() for value in graph.initializers.values()}
        taken |= {name for node in model.graph.all_nodes() for name in (node.name, *(out.name for out in node.outputs))}
        names = (f"modelkiln.{purpose}/{number}" for number in itertools.count(1))
        self._names = (name for name in names if name not in taken)

    def new_name(self) -> str:
        return next(self._names)

    def constant(self, content: Array | list[int]) -> ir.Value:
        """A new initializer. A list stands for int64."""
        name = self.new_name()
        tensor = ir.tensor(np.array(content, np.int64) if isinstance(content, list) else content, name=name)
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self._model.graph.register_initializer(value)
        return value

    def node(self, operator: str, *operands: Operand | None, **attributes: Any) -> ir.Node:
        """A new node, which is in no graph yet. None stands for an optional input that is left out."""
        inputs = [each if isinstance(each, ir.Value | None) else self.constant(each) for each in operands]
        node = ir.node(operator, inputs, attributes, name=self.new_name())
        node.outputs[0].name = self.new_name()
        return node

    def before(self, place: ir.Node, operator: str, *operands: Operand, **attributes: Any) -> ir.Value:
        node = self.node(operator, *operands, **attributes)
        place.prepend(node)
        return node.outputs[0]

    def cast_output(self, output: ir.Value, dtype: ir.DataType) -> None:
        graph, cast = self._model.graph, self.node("Cast", output, to=dtype)
        graph.append(cast)
        result = cast.outputs[0]
        result.name, output.name = output.name, result.name
        result.type, result.shape = ir.TensorType(dtype), output.shape
        graph.outputs[graph.outputs.index(output)] = result

    def hand_over(self, old: ir.Value, new: ir.Value) -> None:
        """Give `new` the name, type, users and place among the outputs that `old` has."""
        name, old.name = old.name, self.new_name()
        new.name, new.type, new.shape = name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)


def set_inputs(node: ir.Node, *inputs: ir.Value | None) -> None:
    node.resize_inputs(len(inputs))
    for position, value in enumerate(inputs):
        node.replace_input_with(position, value)
