"""Replace each node that meets a complex tensor with nodes on its parts."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import onnx_ir as ir

from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.core.graph_editor import GraphEditor, set_inputs
from modelkiln.conversion.core.operators import bodies_of, label
from modelkiln.conversion.passes.complex_numbers.finding import (
    DOMAIN,
    PART_TYPES,
    complex_values,
    is_complex_constant,
    is_marker,
    stated_type,
)
from modelkiln.conversion.passes.complex_numbers.lengths import fix_lengths
from modelkiln.conversion.passes.complex_numbers.operators import RULES, repeated
from modelkiln.conversion.passes.complex_numbers.pairs import Pair, Writer
from modelkiln.conversion.passes.opset import opset_of


class ComplexToRealPass(ir.passes.InPlacePass):
    """Leave only real tensors and standard operators. Raises `ExportError` for an operator that has no such form."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        is_needed = any(map(is_marker, model.graph.all_nodes()))
        if is_needed:
            fix_lengths(model)
            _Lowering(model).run()
        model.opset_imports.pop(DOMAIN, None)
        return ir.passes.PassResult(model, modified=is_needed)


class _Lowering:
    """The rewrite of one model. The old nodes stay until the end, since later ones are looked up by their results."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._editor, self._complex = model, GraphEditor(model, "complex"), complex_values(model)
        self._pairs: dict[ir.Value, Pair] = {}
        self._tables: dict[Hashable, tuple[ir.Value, ir.Value]] = {}
        self._replaced: list[ir.Node] = []

    def run(self) -> None:
        self._lower_graph(self._model.graph)
        for node in self._replaced:
            set_inputs(node)
            assert node.graph is not None
            node.graph.remove(node)
        for graph in self._model.graphs():
            for name in [name for name, value in graph.initializers.items() if is_complex_constant(value)]:
                del graph.initializers[name]

    def _lower_graph(self, graph: ir.Graph) -> None:
        for node in list(graph):
            is_complex = is_marker(node) or not self._complex.isdisjoint([*node.inputs, *node.outputs])
            if not is_complex:
                for body in bodies_of(node):
                    self._lower_graph(body)
                continue
            op = self._writer(node)
            lower = self._control_flow if node.op_type in ("If", "Loop") else self._by_its_rule
            for old, new in zip(node.outputs, lower(op), strict=True):
                if old in self._complex:
                    self._pairs[old] = new
                else:
                    self._editor.hand_over(old, op("Identity", new.real))
            self._replaced.append(node)

    def _writer(self, node: ir.Node) -> Writer:
        known = (self._part_type(value) for value in node.inputs if value is not None and value in self._complex)
        dtype = stated_type(node) or next(known, ir.DataType.FLOAT)
        if node.op_type == "CastLike" and (like := node.inputs[1]) is not None:
            dtype = self._part_type(like)
        return Writer(self._editor, node, PART_TYPES.get(dtype, dtype), opset_of(self._model), self._tables)

    def _part_type(self, value: ir.Value) -> ir.DataType:
        if value in self._pairs:
            return self._pairs[value].op.dtype
        dtype = value.const_value.dtype if value.const_value is not None else value.dtype or ir.DataType.FLOAT
        return PART_TYPES.get(dtype, dtype)

    def _pair(self, op: Writer, value: ir.Value) -> Pair:
        """Any value as a pair, whose further nodes `op` writes."""
        if value not in self._pairs and value.const_value is not None and is_complex_constant(value):
            self._pairs[value] = replace(op, dtype=self._part_type(value)).constant(value.const_value.numpy())
        return replace(self._pairs[value], op=op) if value in self._pairs else Pair(op, value)

    def _by_its_rule(self, op: Writer) -> Sequence[Pair]:
        node, rule = op.place, RULES.get(op.place.op_type)
        made = rule(op, *(None if value is None else self._pair(op, value) for value in node.inputs)) if rule else None
        if made is None:
            raise ExportError(
                "unsupported_op",
                f"{node.op_type} of complex numbers, at {label(node)}, cannot be converted to ONNX.",
                "Write that step in terms of the real and the imaginary part, and save the model again.",
                operators={node.op_type: [label(node)]},
            )
        return [Pair(op, made)] if isinstance(made, ir.Value) else [made] if isinstance(made, Pair) else made

    def _control_flow(self, op: Writer) -> list[Pair]:
        """An `If` or a `Loop` that passes two values for each complex one."""
        node = op.place
        inputs: list[ir.Value | None] = list(node.inputs[:2])
        for body in bodies_of(node):
            variables = list(body.inputs[:2])
            for start, variable in zip(node.inputs[2:], body.inputs[2:], strict=True):
                assert start is not None
                is_complex, own = variable in self._complex, replace(op, dtype=self._part_type(variable))
                inputs += self._pair(own, start).parts if is_complex else [start]
                variables += self._new_variable(own, variable) if is_complex else [variable]
            body.inputs[:] = variables
            self._lower_graph(body)
            self._split_results(op, body)
        count = len(node.outputs) + len(self._complex.intersection(node.outputs))
        results = iter(repeated(op, inputs, count))
        node.attributes.clear()  # The bodies belong to the new node.
        return [
            Pair(
                replace(op, dtype=self._part_type(old)), next(results), next(results) if old in self._complex else None
            )
            for old in node.outputs
        ]

    def _new_variable(self, op: Writer, old: ir.Value) -> list[ir.Value]:
        parts = [ir.Value(name=self._editor.new_name(), type=_like(old, op.dtype), shape=old.shape) for _ in range(2)]
        self._pairs[old] = Pair(op, *parts)
        return parts

    def _split_results(self, op: Writer, body: ir.Graph) -> None:
        """Make a body give both parts of each result that is complex outside it."""
        results, conditions = op.place.outputs, len(body.outputs) - len(op.place.outputs)
        end, outputs = ir.node("Identity", []), list(body.outputs[:conditions])
        body.append(end)
        for inner, outer in zip(body.outputs[conditions:], results, strict=True):
            if outer not in self._complex:
                outputs.append(inner)
                continue
            own = replace(op, place=end, dtype=self._part_type(inner))
            for part in self._pair(own, inner).parts:
                outputs.append(own("Identity", part))
                outputs[-1].type = _like(inner, own.dtype)
        body.outputs[:] = outputs
        body.remove(end)


def _like(value: ir.Value, dtype: ir.DataType) -> ir.TypeProtocol:
    """A value's type with other elements."""
    return ir.SequenceType(ir.TensorType(dtype)) if isinstance(value.type, ir.SequenceType) else ir.TensorType(dtype)
