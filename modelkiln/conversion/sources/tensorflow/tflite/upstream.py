"""The tensors before a TFLite model's last activations, and what LiteRT makes of other values in their place.

They back an output that shows little itself. And in a quantised model, one step in them is many steps in the output.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer
from modelkiln.conversion.sources.tensorflow.tflite.editing import add_tensor
from modelkiln.conversion.sources.tensorflow.tflite.interpreter import open_interpreter
from modelkiln.conversion.sources.tensorflow.tflite.rounding import KEEPS_VALUES

_RANKINGS = {"ARG_MAX", "ARG_MIN"}
_ACTIVATIONS = {"LOGISTIC", "RELU", "RELU6", "SOFTMAX", "TANH", *_RANKINGS}


@dataclass(frozen=True)
class Scores:
    """A tensor from which only activations and changes of form lead to an output."""

    name: str  # It ends in the number, since a file may give several tensors one name.
    number: int
    is_decisive: bool  # It is rounded or ranked, so a near tie may fall either way.
    tail: bytes  # A model of the upload's operators from there to the output.

    @cached_property
    def _interpreter(self) -> Any:
        return open_interpreter(self.tail)

    def output_for(self, values: Array) -> Array:
        """The output if the tensor had these values."""
        interpreter = self._interpreter
        (first,), (last,) = interpreter.get_input_details(), interpreter.get_output_details()
        interpreter.resize_tensor_input(first["index"], values.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(first["index"], values)
        interpreter.invoke()
        return np.asarray(interpreter.get_tensor(last["index"]))


def scores_before(file: File, subgraph: int, outputs: Mapping[str, int]) -> dict[str, Scores]:
    """For each output of this subgraph that ends in activations, what the first of them takes."""
    model = flatbuffer.read(file)  # Afresh, since the original never runs what the exporter has changed.
    main, found = model.subgraphs[subgraph], {}
    for output, number in outputs.items():
        if not (tail := _tail(model, main, number)):
            continue
        first = int(tail[0][1].inputs[0])
        is_decisive = bool(flatbuffer.step_of(main.tensors[first])) or any(kind in _RANKINGS for kind, _ in tail)
        name = f"{flatbuffer.name_of(main.tensors[first])[:80]}:{first}"
        found[output] = Scores(name, first, is_decisive, _as_a_model(model, main, [each for _, each in tail]))
    return found


def _tail(model: Any, main: Any, output: int) -> list[tuple[str, Any]]:
    """The operators from the first of the last activations to the output. All their other operands are constants."""
    makers = {
        number: (kind, operator)
        for kind, operator in flatbuffer.operators_in(model, main)
        for number in flatbuffer.numbers(operator.outputs)
    }
    chain: list[tuple[str, Any]] = []
    tail, number = [], output
    while number in makers and makers[number][0] in (*KEEPS_VALUES, "QUANTIZE", *_ACTIVATIONS):
        kind, operator = makers.pop(number)
        number, *others = flatbuffer.numbers(operator.inputs)
        if not all(flatbuffer.is_constant(model, main.tensors[each]) for each in others):
            break
        chain = [(kind, operator), *chain]
        # What a variable gives has no tensor of its own in the export.
        if kind in _ACTIVATIONS and number in makers and makers[number][0] != "READ_VARIABLE":
            tail = chain
    return tail


def _as_a_model(model: Any, main: Any, operators: list[Any]) -> bytes:
    part, subgraph, numbers = copy.copy(model), copy.copy(main), dict[int, int]()
    part.subgraphs, part.buffers, part.operatorCodes = [subgraph], model.buffers[:1], []
    part.signatureDefs, part.metadata, part.metadataBuffer = [], None, None
    subgraph.tensors, subgraph.operators = [], []

    def taken_over(number: int) -> int:
        if number not in numbers:
            tensor = copy.copy(main.tensors[number])
            part.buffers.append(model.buffers[tensor.buffer])
            tensor.buffer = len(part.buffers) - 1
            numbers[number] = add_tensor(subgraph, tensor)
        return numbers[number]

    for operator in map(copy.copy, operators):
        part.operatorCodes.append(model.operatorCodes[operator.opcodeIndex])
        operator.opcodeIndex = len(subgraph.operators)
        operator.inputs, operator.outputs = ([*map(taken_over, side)] for side in (operator.inputs, operator.outputs))
        subgraph.operators.append(operator)
    subgraph.inputs, subgraph.outputs = subgraph.operators[0].inputs[:1], subgraph.operators[-1].outputs
    return flatbuffer.serialised(part)
