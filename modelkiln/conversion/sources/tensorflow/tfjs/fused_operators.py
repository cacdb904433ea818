"""Spell out the operators of a TensorFlow.js graph that TensorFlow lacks, or reads more narrowly."""

import math
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import tensorflow as tf

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    control_inputs,
    definition,
    make_constant,
    make_node,
    node_name,
    shape_of,
)

_FUSED = {
    "_FusedConv2D": "Conv2D",
    "_FusedConv3D": "Conv3D",
    "_FusedMatMul": "MatMul",
    "FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
    "_FusedDepthwiseConv2dNative": "DepthwiseConv2dNative",
}
_FLOAT = tf.float32.as_datatype_enum


def unfuse(nodes: Any, results: MutableMapping[str, str] | None = None) -> None:
    """Edit the nodes of a graph, or those of a function with these `results`."""
    by_name, respelled = {node.name: node for node in nodes}, {}
    has_loops = any(node.op == "Enter" for node in by_name.values())
    for node in list(by_name.values()):
        if node.op not in (*_FUSED, "Prelu") and (node.op != "BiasAdd" or not _is_a_sum(node, node.input[1], by_name)):
            continue
        chain = _Chain(node, by_name, in_function=results is not None, has_loops=has_loops)
        chain.spell_out()
        *earlier, last = chain.nodes
        last.name = node.name
        node.CopyFrom(last)
        nodes.extend(earlier)
        respelled[node.name] = chain.reference(last)

    def respell(reference: str) -> str:
        return reference if reference.startswith("^") else respelled.get(node_name(reference), reference)

    for node in nodes:
        node.input[:] = list(map(respell, node.input))
    if results is not None:
        results.update({key: respell(reference) for key, reference in results.items()})


def _is_a_sum(node: Node, bias: str, by_name: Mapping[str, Node]) -> bool:
    """Whether a bias may be more than a vector. The converter calls any sum after a convolution or a product one."""
    source = by_name.get(node_name(bias))
    is_constant = source is not None and source.op == "Const"
    shape = shape_of(source.attr["value"].tensor.tensor_shape) if source and is_constant else None
    is_channels_first = "data_format" in node.attr and node.attr["data_format"].s.startswith(b"NC")
    return not is_channels_first and (shape is None or len(shape) != 1 or shape == [1])


class _Chain:
    """The plain nodes that stand for one node."""

    def __init__(self, fused: Node, by_name: Mapping[str, Node], *, in_function: bool, has_loops: bool) -> None:
        self._fused, self._by_name, self._in_function, self._has_loops = fused, by_name, in_function, has_loops
        self._operands = [reference for reference in fused.input if not reference.startswith("^")]
        self._dtype = fused.attr["T"].type if "T" in fused.attr else _FLOAT
        self.nodes: list[Node] = []

    def reference(self, node: Node) -> str:
        return f"{node.name}:{definition(node.op).output_arg[0].name}:0" if self._in_function else str(node.name)

    def spell_out(self) -> None:
        fused, x = self._fused, self._next_operand()
        if fused.op in _FUSED:
            x = self._add(_FUSED[fused.op], x, self._next_operand(), copies_attributes=True)
        steps = [step.decode() for step in fused.attr["fused_ops"].list.s] if fused.op in _FUSED else [fused.op]
        for step in steps:
            x = self._apply(step, x)
        first = next(node for node in self.nodes if node.op != "Const")
        first.input.extend(control_inputs(fused))

    def _apply(self, step: str, x: str) -> str:
        add, number = self._add, self._number
        match step:
            case "NoOp" | "Linear":
                return x
            case "Relu" | "Relu6" | "Elu" | "Sigmoid" | "Tanh" | "Softplus":
                return add(step, x)
            case "BiasAdd" if not _is_a_sum(self._fused, self._operands[0], self._by_name):
                result = add(step, x, self._next_operand())
                self.nodes[-1].attr["data_format"].s = b"NCHW" if self._layout().startswith(b"NC") else b"NHWC"
                return result
            case "BiasAdd" | "Add":
                return add("AddV2", x, self._next_operand())
            case "LeakyRelu":
                result = add(step, x)
                self.nodes[-1].attr["alpha"].f = self._setting("leakyrelu_alpha", 0.2)
                return result
            case "Prelu":
                below = add("Mul", add("Minimum", x, number(0)), self._next_operand())
                return add("AddV2", add("Relu", x), below)
            case "FusedBatchNorm":
                result = add("FusedBatchNorm", x, *(self._next_operand() for _ in range(4)))
                self.nodes[-1].attr["epsilon"].f = self._setting("epsilon", 1e-4)
                self.nodes[-1].attr["data_format"].s = self._layout()
                self.nodes[-1].attr["is_training"].b = False
                return result
            case "GeluExact":
                return self._gelu(x, add("Erf", add("Mul", x, number(math.sqrt(0.5)))))
            case "GeluApproximate":
                cubic = add("AddV2", x, add("Mul", add("Pow", x, number(3)), number(0.044715)))
                return self._gelu(x, add("Tanh", add("Mul", cubic, number(math.sqrt(2 / math.pi)))))
        name, operator = self._fused.name, self._fused.op
        message = f"{operator} at {name} is fused with {step}, which TensorFlow.js does not have either."
        hint = "Upload the model that it was converted from."
        raise ModelkilnError("unsupported_op", message, hint, operators={operator: [name]})

    def _gelu(self, x: str, curve: str) -> str:
        return self._add("Mul", self._add("Mul", x, self._number(0.5)), self._add("AddV2", curve, self._number(1)))

    def _next_operand(self) -> str:
        return str(self._operands.pop(0))

    def _layout(self) -> bytes:
        return bytes(self._fused.attr["data_format"].s) if "data_format" in self._fused.attr else b"NHWC"

    def _setting(self, key: str, default: float) -> float:
        return float(self._fused.attr[key].f) if key in self._fused.attr else default

    def _name(self, operator: str) -> str:
        return f"{self._fused.name}/unfused_{len(self.nodes)}_{operator}"

    def _add(self, operator: str, *inputs: str, copies_attributes: bool = False) -> str:
        node = make_node(self._name(operator), operator, inputs, T=self._dtype)
        for key in (each.name for each in definition(operator).attr if copies_attributes):
            if key in self._fused.attr:
                node.attr[key].CopyFrom(self._fused.attr[key])
        self.nodes.append(node)
        return self.reference(node)

    def _number(self, value: float) -> str:
        # Inside a TensorFlow 1 loop, a constant has to be tied to a node that is inside too.
        ties = [f"^{node_name(self._fused.input[0])}"] if self._has_loops else []
        self.nodes.append(make_constant(self._name("Const"), np.array(value, np.float32), ties))
        return self.reference(self.nodes[-1])
