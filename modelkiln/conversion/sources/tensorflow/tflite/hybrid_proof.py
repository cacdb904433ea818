"""Show that rounding is all that sets a hybrid layer apart from its twin, on activations that need none."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer, hybrid, recurrent
from modelkiln.conversion.sources.tensorflow.tflite.editing import add_tensor
from modelkiln.conversion.sources.tensorflow.tflite.hybrid import ACTIVATIONS_AT, Layer
from modelkiln.conversion.sources.tensorflow.tflite.interpreter import open_interpreter
from modelkiln.conversion.sources.tensorflow.tflite.selection import USE_ITS_SOURCE

_TOLERANCE = 1e-4  # Of a layer's largest result.
_PROJECTED_TOLERANCE = 0.03  # An LSTM rounds what it projects, whatever its inputs are.


def prove_twin(model: Any) -> None:
    """Run each hybrid layer and its twin on zeros and ones, and refuse the model if any differ."""
    layers = hybrid.hybrid_layers(model)
    bench, feed = _side_by_side(model, layers)
    try:
        in_file = _run(bench, feed)
        hybrid.dequantise_weights(bench)
        in_twin = _run(bench, feed)
    except (RuntimeError, ValueError) as error:
        message = f"LiteRT cannot run the layers that have eight-bit weights: {gist(error)}"
        raise ModelkilnError("unsupported_op", message, USE_ITS_SOURCE) from error
    makers = [layer for layer in layers for _ in layer.operator.outputs]
    differing = [
        f"{layer.kind} at {layer.name}"
        for layer, own, twins in zip(makers, in_file, in_twin, strict=True)
        if not np.allclose(own, twins, rtol=0, atol=_tolerance(layer) * np.abs(twins).max(initial=0))
    ]
    if differing:
        message = (
            f"LiteRT's results for {listed(dict.fromkeys(differing))} differ from what the eight-bit weights give in "
            "float32, even on inputs that need no rounding. So a conversion cannot be checked."
        )
        raise ModelkilnError("unsupported_op", message, USE_ITS_SOURCE)


def _tolerance(layer: Layer) -> float:
    projects = layer.kind in recurrent.KINDS and "projection" in recurrent.RecurrentLayer(*layer).directions()[0]
    return _PROJECTED_TOLERANCE if projects else _TOLERANCE


def _side_by_side(model: Any, layers: list[Layer]) -> tuple[Any, list[Array]]:
    """A model that holds only these layers, each with inputs of its own, and values for those."""
    bench, subgraph, feed = copy.copy(model), schema.SubGraphT(), []
    bench.subgraphs, bench.signatureDefs, bench.operatorCodes = [subgraph], [], list(model.operatorCodes)
    subgraph.tensors, subgraph.operators, subgraph.inputs, subgraph.outputs = [], [], [], []
    for layer in layers:
        operator = copy.copy(layer.operator)
        operator.inputs = []
        for tensor, values in (_recurrent_operands if layer.kind in recurrent.KINDS else _operands)(model, layer):
            if tensor and values is not None:
                tensor = copy.copy(tensor)
                tensor.shape, tensor.shapeSignature, tensor.buffer = list(values.shape), None, 0
            operator.inputs.append(add_tensor(subgraph, tensor) if tensor else -1)
            if values is not None:
                subgraph.inputs.append(operator.inputs[-1])
                feed.append(values)
        operator.outputs = [add_tensor(subgraph, schema.TensorT([])) for _ in operator.outputs]
        operator.intermediates = None
        subgraph.operators.append(operator)
        subgraph.outputs += operator.outputs
    return bench, feed


def _operands(model: Any, layer: Layer) -> Iterator[tuple[Any, Array | None]]:
    """Each input's tensor, with values unless it is a constant. Sizes are our own, as free ones are stored as 1."""
    random, options, kernel = np.random.default_rng(0), layer.operator.builtinOptions, layer.weights[1].shape
    for position, number in enumerate(layer.operator.inputs):
        tensor, values = layer.subgraph.tensors[number] if number >= 0 else None, None
        if position == ACTIVATIONS_AT[layer.kind]:
            values = random.integers(0, 2, _small_shape(layer)).astype(np.float32)
        elif position == 0:  # The size of a transposed convolution's result.
            strides, is_valid = np.array([options.strideH, options.strideW]), options.padding == schema.Padding.VALID
            values = np.array([1, *(strides + kernel[1:3] if is_valid else 2 * strides), kernel[0]], np.int32)
        elif tensor and not flatbuffer.is_constant(model, tensor):
            values = random.integers(0, 2, tensor.shape).astype(flatbuffer.NUMPY_TYPES[tensor.type])
        yield tensor, values


def _recurrent_operands(model: Any, layer: Layer) -> Iterator[tuple[Any, Array | None]]:
    """The same for one step of a recurrent layer, from a state that needs no rounding either."""
    random = np.random.default_rng(0)
    for role, number in zip(recurrent.RecurrentLayer(*layer).roles, layer.operator.inputs, strict=False):
        tensor = layer.subgraph.tensors[number] if number >= 0 else None
        if tensor is None or flatbuffer.is_constant(model, tensor):
            yield tensor, None
            continue
        shape = list(tensor.shape)
        if role in (*recurrent.SEQUENCES, *recurrent.STATES):
            shape[:-1] = [1] * (len(shape) - 1)
        values = random.integers(0, 2, shape)
        values.flat[0] = 1
        yield tensor, values.astype(flatbuffer.NUMPY_TYPES[tensor.type])


def _small_shape(layer: Layer) -> list[int]:
    options, kernel, stored = layer.operator.builtinOptions, layer.weights[1].shape, layer.activations.shape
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
