"""Write a TFLite file operator by operator, for those that today's converter does not write."""

from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from tests.sweep.tflite_case import LiteCase


class Builder:
    """A model with one subgraph. Tensors are known by their numbers, and -1 stands for an absent one."""

    def __init__(self):
        self.main = schema.SubGraphT(tensors=[], operators=[], name=b"main")
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[self.main], buffers=[schema.BufferT()])
        self._random = np.random.default_rng(0)

    def tensor(self, shape, dtype="float32", scale=None, zero=0, **fields):
        """A negative size is free."""
        tensor = schema.TensorT(shape=[abs(size) for size in shape], **fields)
        tensor.name = f"tensor_{len(self.main.tensors)}".encode()
        tensor.type = getattr(schema.TensorType, str(dtype).upper())
        if min(shape, default=0) < 0:
            tensor.shapeSignature = [max(size, -1) for size in shape]
        if scale:
            tensor.quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero])
        self.main.tensors.append(tensor)
        return len(self.main.tensors) - 1

    def shape(self, number):
        tensor = self.main.tensors[number]
        return [size * np.sign(free) for size, free in zip(tensor.shape, tensor.shapeSignature or tensor.shape)]  # noqa: B905

    def constant(self, values, dtype="float32", scale=None, zero=0):
        if scale:
            values = np.round(values / scale + zero)
        self.model.buffers.append(schema.BufferT(np.frombuffer(np.asarray(values, dtype).tobytes(), np.uint8)))
        return self.tensor(np.shape(values), dtype, scale, zero, buffer=len(self.model.buffers) - 1)

    def weights(self, *shape, dtype="float32", scale=None, mean=0.0):
        """Random weights. Integers without a `scale` fill their range, and halves are expanded by DEQUANTIZE."""
        values = mean + self._random.standard_normal(shape) / 2
        if dtype == "float16":
            return self.add("DEQUANTIZE", [self.constant(values, dtype)], [self.tensor(shape)])[0]
        if dtype != "float32":
            scale = scale or np.abs(values).max() / np.iinfo(dtype).max
        return self.constant(values, dtype, scale)

    def add(self, kind, inputs, outputs, options=None, **fields):
        """Add an operator, and return its outputs. A custom one has bytes for options."""
        operator = schema.OperatorT(len(self.model.operatorCodes), inputs, outputs, **fields)
        code = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        name = kind.encode() if code == schema.BuiltinOperator.CUSTOM else None
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), name, builtinCode=code))
        if name:
            operator.customOptions = list(options or b"")
        elif options:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self.main.operators.append(operator)
        return outputs

    def serialised(self, inputs, outputs):
        self.main.inputs, self.main.outputs = inputs, outputs
        sides = (
            [schema.TensorMapT(f"{letter}{at}".encode(), number) for at, number in enumerate(side)]
            for letter, side in (("x", inputs), ("y", outputs))
        )
        self.model.signatureDefs = [schema.SignatureDefT(*sides, b"serving_default")]
        return bytes(flatbuffer_utils.convert_object_to_bytearray(self.model))


@dataclass(frozen=True)
class BuiltCase(LiteCase):
    """A setting whose `build` takes a `Builder` and the inputs' numbers, and returns those of the outputs."""

    def _converted(self, feeds):
        builder = Builder()
        inputs = [builder.tensor(spec.shape, spec.dtype) for spec in self.inputs]
        return builder.serialised(inputs, list(self.build(builder, *inputs)))
