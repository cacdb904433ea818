"""The reference for dynamic-range quantisation, in which layers have eight-bit weights and float activations.

LiteRT's hybrid kernels round those activations to eight bits as they run, and ONNX does not. So the reference is a
twin of the file, in which LiteRT's own DEQUANTIZE operator expands the weights for its float kernels. That rounding
is shown to be all that sets the two apart: on activations that eight bits hold exactly, every layer must agree.
"""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer
from modelkiln.conversion.sources.tensorflow.tflite.interpreter import open_interpreter
from modelkiln.conversion.sources.tensorflow.tflite.selection import USE_ITS_SOURCE

# The position of each kind's activations. The weights are the second input of all.
_ACTIVATIONS_AT = {"BATCH_MATMUL": 0, "CONV_2D": 0, "DEPTHWISE_CONV_2D": 0, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 2}
_TOLERANCE = 1e-4  # Of a layer's largest result.


class Layer(NamedTuple):
    """An operator that LiteRT runs with a hybrid kernel."""

    kind: str
    operator: Any
    subgraph: Any

    @property
    def name(self) -> str:
        return flatbuffer.name_of(self.subgraph.tensors[self.operator.outputs[0]])[:80]

    @property
    def weights(self) -> Any:
        return self.subgraph.tensors[self.operator.inputs[1]]

    @property
    def activations(self) -> Any:
        return self.subgraph.tensors[self.operator.inputs[_ACTIVATIONS_AT[self.kind]]]


def hybrid_layers(model: Any) -> list[Layer]:
    layers = (Layer(*entry) for entry in flatbuffer.operators_of(model) if entry[0] in _ACTIVATIONS_AT)
    return [
        layer
        for layer in layers
        if layer.activations.type == schema.TensorType.FLOAT32 and layer.weights.type in flatbuffer.EIGHT_BIT
    ]


def dequantise_weights(model: Any) -> None:
    """Turn the model into its twin."""
    for layer in hybrid_layers(model):
        # The hybrid kernels read even uint8 weights as int8, and know no zero point.
        signed = copy.copy(layer.weights)
        signed.type, signed.quantization = schema.TensorType.INT8, copy.copy(signed.quantization)
        signed.quantization.zeroPoint = np.zeros(len(signed.quantization.scale), np.int64)
        number = _add_tensor(layer.subgraph, signed)
        if signed.sparsity:
            number = _insert(model, layer, schema.BuiltinOperator.DENSIFY, number, signed.type, signed.quantization)
        number = _insert(model, layer, schema.BuiltinOperator.DEQUANTIZE, number, schema.TensorType.FLOAT32, None)
        layer.operator.inputs = [layer.operator.inputs[0], number, *layer.operator.inputs[2:]]


def _add_tensor(subgraph: Any, tensor: Any) -> int:
    subgraph.tensors.append(tensor)
    return len(subgraph.tensors) - 1


def _insert(model: Any, layer: Layer, builtin: int, source: int, dtype: int, quantisation: Any) -> int:
    """Insert an operator with one input before the layer, and return the number of its result."""
    code, operator, result = schema.OperatorCodeT(), schema.OperatorT(), _new_tensor(layer.weights.shape, dtype)
    code.builtinCode = code.deprecatedBuiltinCode = builtin
    model.operatorCodes.append(code)
    result.quantization = quantisation
    operator.opcodeIndex = len(model.operatorCodes) - 1
    operator.inputs, operator.outputs = [source], [_add_tensor(layer.subgraph, result)]
    layer.subgraph.operators.insert(layer.subgraph.operators.index(layer.operator), operator)
    return int(operator.outputs[0])


def _new_tensor(shape: Any, dtype: int = schema.TensorType.FLOAT32) -> Any:
    tensor = schema.TensorT()
    tensor.shape, tensor.type = list(shape), dtype
    return tensor


def prove_twin(model: Any) -> None:
    """Run each hybrid layer and its twin on zeros and ones, and refuse the model if any differ."""
    layers = hybrid_layers(model)
    bench, feed = _side_by_side(model, layers)
    try:
        in_file = _run(bench, feed)
        dequantise_weights(bench)
        in_twin = _run(bench, feed)
    except (RuntimeError, ValueError) as error:
        message = f"LiteRT cannot run the layers that have eight-bit weights: {gist(error)}"
        raise ModelkilnError("unsupported_op", message, USE_ITS_SOURCE) from error
    differing = [
        f"{layer.kind} at {layer.name}"
        for layer, own, twins in zip(layers, in_file, in_twin, strict=True)
        if not np.allclose(own, twins, rtol=0, atol=_TOLERANCE * np.abs(twins).max(initial=0))
    ]
    if differing:
        message = (
            f"LiteRT's results for {listed(differing)} do not follow from the eight-bit weights, even on inputs that "
            "need no rounding. So a conversion cannot be checked."
        )
        raise ModelkilnError("unsupported_op", message, USE_ITS_SOURCE)


def _side_by_side(model: Any, layers: list[Layer]) -> tuple[Any, list[Array]]:
    """A model that holds only these layers, each with inputs of its own, and values for those."""
    bench, subgraph, feed = copy.copy(model), schema.SubGraphT(), []
    bench.subgraphs, bench.signatureDefs, bench.operatorCodes = [subgraph], [], list(model.operatorCodes)
    subgraph.tensors, subgraph.operators, subgraph.inputs, subgraph.outputs = [], [], [], []
    for layer in layers:
        operator = copy.copy(layer.operator)
        operator.inputs = []
        for tensor, values in _operands(model, layer):
            operator.inputs.append(_add_tensor(subgraph, tensor) if tensor else -1)
            if values is not None:
                subgraph.inputs.append(operator.inputs[-1])
                feed.append(values)
        operator.outputs = [_add_tensor(subgraph, _new_tensor([]))]
        subgraph.operators.append(operator)
        subgraph.outputs += operator.outputs
    return bench, feed


def _operands(model: Any, layer: Layer) -> Iterator[tuple[Any, Array | None]]:
    """Each input's tensor, with values unless it is a constant. Sizes are our own, as free ones are stored as 1."""
    random, options, kernel = np.random.default_rng(0), layer.operator.builtinOptions, layer.weights.shape
    for position, number in enumerate(layer.operator.inputs):
        tensor, values = layer.subgraph.tensors[number] if number >= 0 else None, None
        if position == _ACTIVATIONS_AT[layer.kind]:
            values = random.integers(0, 2, _small_shape(layer)).astype(np.float32)
        elif position == 0:  # The size of a transposed convolution's result.
            strides, is_valid = np.array([options.strideH, options.strideW]), options.padding == schema.Padding.VALID
            values = np.array([1, *(strides + kernel[1:3] if is_valid else 2 * strides), kernel[0]], np.int32)
        elif tensor and not flatbuffer.is_constant(model, tensor):
            values = random.integers(0, 2, tensor.shape).astype(flatbuffer.NUMPY_TYPES[tensor.type])
        if tensor and values is not None:
            tensor = copy.copy(tensor)
            tensor.shape, tensor.shapeSignature, tensor.buffer = list(values.shape), None, 0
        yield tensor, values


def _small_shape(layer: Layer) -> list[int]:
    options, kernel, stored = layer.operator.builtinOptions, layer.weights.shape, layer.activations.shape
    if layer.kind == "FULLY_CONNECTED":
        return [4, kernel[-1]]
    if layer.kind == "BATCH_MATMUL":
        inner = kernel[-1 if options.adjY else -2]
        return [*kernel[:-2], *([inner, 4] if options.adjX else [4, inner])]
    if layer.kind == "TRANSPOSE_CONV":
        return [1, 2, 2, kernel[-1]]
    channels = stored[-1] if stored is not None and len(stored) == 4 else kernel[-1]
    return [1, kernel[1] * options.dilationHFactor + 1, kernel[2] * options.dilationWFactor + 1, channels]


def _run(model: Any, feed: list[Array]) -> list[Array]:
    interpreter, subgraph = open_interpreter(flatbuffer.serialised(model)), model.subgraphs[0]
    interpreter.allocate_tensors()
    for number, values in zip(subgraph.inputs, feed, strict=True):
        interpreter.set_tensor(number, values)
    interpreter.invoke()
    return [interpreter.get_tensor(number) for number in subgraph.outputs]
