"""Turn float64 into float32. TensorRT does so without a word, and doing it here lets the result be checked."""

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor

_DOUBLE, _FLOAT = ir.DataType.DOUBLE, ir.DataType.FLOAT


def _values_of(model: ir.Model) -> list[ir.Value]:
    given = [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    return [*given, *(value for node in model.graph.all_nodes() for value in node.outputs)]


def has_doubles(model: ir.Model) -> bool:
    return any(value.dtype == _DOUBLE for value in _values_of(model))


class SinglePrecisionPass(ir.passes.FunctionalPass):
    """Make a model compute in float32 where it has float64. Its inputs and outputs keep their types."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        model = model.clone()
        editor, graph = GraphEditor(model, "single"), model.graph
        outputs = [value for value in graph.outputs if value.dtype == _DOUBLE and value.producer()]
        for value in _values_of(model):
            if value.dtype == _DOUBLE and value not in graph.inputs:
                value.type = ir.TensorType(_FLOAT)
                if value.const_value is not None:
                    value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)
        for node in graph.all_nodes():
            for name, attribute in list(node.attributes.items()):
                if name in ("to", "dtype") and attribute.value == _DOUBLE:
                    node.attributes.add(ir.AttrInt64(name, _FLOAT))
                elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _DOUBLE:
                    node.attributes.add(ir.AttrTensor(name, ir.tensor(attribute.value.numpy().astype(np.float32))))
        for value in (value for value in graph.inputs if value.dtype == _DOUBLE and value.uses()):
            users, single = value.uses(), editor.before(graph[0], "Cast", value, to=_FLOAT)
            single.type, single.shape = ir.TensorType(_FLOAT), value.shape
            for user, position in users:
                user.replace_input_with(position, single)
        for value in outputs:
            editor.cast_output(value, _DOUBLE)
        return ir.passes.PassResult(model, modified=True)
