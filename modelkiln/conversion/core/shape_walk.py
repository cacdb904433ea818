"""Work out every tensor's shape for given input sizes, one node at a time, without the inputs' values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from modelkiln.conversion.core.operators import bodies_of, is_random, is_standard, operands_of
from modelkiln.conversion.core.tensors import Array

Sizes = tuple[int | None, ...]
_LARGEST_EVALUATED = 64  # Enough for any shape, and its arithmetic.


@dataclass(frozen=True)
class _Known:
    type: onnx.TypeProto
    sizes: Sizes | None
    content: Array | None = None


class ShapeWalk:
    """Shape inference that goes one node at a time. It evaluates small tensors, since they decide other shapes."""

    def __init__(self, model: ir.Model, inputs: Mapping[str, Sequence[int]]) -> None:
        self._opsets = dict(model.opset_imports)
        self._imports = [onnx.helper.make_opsetid(domain, version) for domain, version in self._opsets.items()]
        self._known = {value: _tensor(value.dtype, inputs[str(value.name)]) for value in model.graph.inputs}

    def sizes(self, value: ir.Value | None) -> Sizes | None:
        known = self._of(value)
        return known.sizes if known else None

    def whole_sizes(self, value: ir.Value | None) -> tuple[int, ...] | None:
        """A tensor's sizes, if all are known."""
        sizes = self.sizes(value)
        return None if sizes is None or None in sizes else tuple(size or 0 for size in sizes)

    def content(self, value: ir.Value | None) -> Array | None:
        known = self._of(value)
        return known.content if known else None

    def step(self, node: ir.Node) -> bool:
        """Learn about the node's results. False if it cannot take inputs of these sizes."""
        operands = {value: self._of(value) for value in operands_of(node) if value.graph is node.graph}
        known = {str(value.name): entry for value, entry in operands.items() if entry}
        if len(known) < len(operands) or not is_standard(node):
            return True
        proto = ir.serde.serialize_node(node)
        contents = {name: entry.content for name, entry in known.items() if entry.content is not None}
        try:
            types = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain),
                proto,
                {name: entry.type for name, entry in known.items()},
                {name: onnx.numpy_helper.from_array(content) for name, content in contents.items()},
                opset_imports=self._imports,
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError):
            return False
        results = [value for value in node.outputs if value.name in types]
        self._known |= {value: _Known(types[str(value.name)], _sizes_in(types[str(value.name)])) for value in results}
        shapes = [self.whole_sizes(value) for value in results]
        is_small = all(shape is not None and math.prod(shape) <= _LARGEST_EVALUATED for shape in shapes)
        if results and is_small and not bodies_of(node) and not is_random(node):
            self._evaluate(node, proto, contents)
        return True

    def _evaluate(self, node: ir.Node, proto: onnx.NodeProto, contents: dict[str, Array]) -> None:
        if node.op_type in ("Shape", "Size") and (sizes := self.whole_sizes(node.inputs[0])) is not None:
            contents = {proto.input[0]: np.broadcast_to(np.int8(0), sizes)}
        if any(name and name not in contents for name in proto.input):
            return
        try:
            with np.errstate(all="ignore"):
                arrays = ReferenceEvaluator(proto, self._opsets).run(None, contents)
        except Exception:  # The reference implementation raises what NumPy does. The result then stays unknown.
            return
        for value, array in zip(node.outputs, arrays, strict=False):
            if value in self._known:
                known = self._known[value]
                dtype = ir.DataType(known.type.tensor_type.elem_type).numpy()
                self._known[value] = _Known(known.type, known.sizes, np.asarray(array, dtype))

    def _of(self, value: ir.Value | None) -> _Known | None:
        if value is not None and value not in self._known and (tensor := value.const_value) is not None:
            content = tensor.numpy() if tensor.size <= _LARGEST_EVALUATED else None
            self._known[value] = _tensor(tensor.dtype, tensor.shape.numpy(), content)
        return self._known.get(value) if value is not None else None


def _tensor(dtype: ir.DataType | None, sizes: Sequence[int], content: Array | None = None) -> _Known:
    return _Known(onnx.helper.make_tensor_type_proto(dtype or 0, sizes), tuple(sizes), content)


def _sizes_in(kind: onnx.TypeProto) -> Sizes | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    return tuple(size.dim_value if size.HasField("dim_value") else None for size in kind.tensor_type.shape.dim)
