"""Resource variables in a TFLite model. Those that are only read become constants, and the others are refused."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import stateful_model
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer
from modelkiln.conversion.sources.tensorflow.tflite.editing import fill
from modelkiln.conversion.sources.tensorflow.tflite.interpreter import open_interpreter
from modelkiln.conversion.sources.tensorflow.tflite.selection import USE_ITS_SOURCE, keep_subgraphs_of

_Variable = tuple[bytes, bytes]  # Its container and its name.
_Handles = dict[tuple[Any, int], _Variable]  # By subgraph and tensor.


def refuse_state(model: Any) -> None:
    """Refuse a model that writes a variable on each call. The subgraph that initialises variables runs only once."""
    initialisers = _initialisers(model)
    written = [
        f"{flatbuffer.name_of(subgraph.tensors[operator.inputs[0]])[:80]} (ASSIGN_VARIABLE)"
        for kind, operator, subgraph in flatbuffer.operators_of(model)
        if kind == "ASSIGN_VARIABLE" and subgraph not in initialisers
    ]
    if written:
        raise stateful_model(dict.fromkeys(written))


def freeze_variables(model: Any) -> list[str]:
    """Replace each read with its variable's first value. Returns the names of the variables that are read."""
    handles = _handles(model)
    if not handles:
        return []
    values = dict(pair for subgraph in _initialisers(model) for pair in _first_values(model, subgraph, handles))
    read = []
    for kind, operator, subgraph in list(flatbuffer.operators_of(model)):
        if kind == "READ_VARIABLE" and (variable := handles.get((subgraph, operator.inputs[0]))) in values:
            fill(model, subgraph.tensors[operator.outputs[0]], values[variable])
            read.append(variable[1].decode(errors="replace"))
        elif kind == "VAR_HANDLE":  # Loops and branches still hand it round, so it has to be something.
            fill(model, subgraph.tensors[operator.outputs[0]], np.zeros((), np.int32))
        elif kind != "CALL_ONCE":
            continue
        subgraph.operators.remove(operator)
    for subgraph, number in handles:
        tensor = subgraph.tensors[number]
        tensor.type, tensor.shape, tensor.shapeSignature = schema.TensorType.INT32, [], None
    keep_subgraphs_of(model, 0)
    return list(dict.fromkeys(read))


def _initialisers(model: Any) -> list[Any]:
    calls = (operator for kind, operator, _ in flatbuffer.operators_of(model) if kind == "CALL_ONCE")
    return [model.subgraphs[call.builtinOptions.initSubgraphIndex] for call in calls]


def _handles(model: Any) -> _Handles:
    """The variable that each handle stands for, followed into loops and branches and out of loops."""
    operators = list(flatbuffer.operators_of(model))
    handles: _Handles = {
        (subgraph, operator.outputs[0]): (operator.builtinOptions.container, operator.builtinOptions.sharedName)
        for kind, operator, subgraph in operators
        if kind == "VAR_HANDLE"
    }
    links = []
    for kind, operator, subgraph in (entry for entry in operators if entry[0] in ("IF", "WHILE")):
        given = [(subgraph, number) for number in operator.inputs[int(kind == "IF") :]]
        called = (model.subgraphs[number] for number in flatbuffer.called_subgraphs(operator).values())
        takers = [(each, each.inputs) for each in called] + [(subgraph, operator.outputs)] * (kind == "WHILE")
        links += [(old, (each, new)) for each, numbers in takers for old, new in zip(given, numbers, strict=False)]
    while found := {new: handles[old] for old, new in links if old in handles and new not in handles}:
        handles |= found
    return handles


def _first_values(model: Any, initialiser: Any, handles: _Handles) -> Iterator[tuple[_Variable, Array]]:
    """What an initialising subgraph assigns. LiteRT runs it, since it may first dequantise a weight."""
    writes = [
        operator
        for kind, operator, subgraph in flatbuffer.operators_of(model)
        if kind == "ASSIGN_VARIABLE" and subgraph is initialiser and (subgraph, operator.inputs[0]) in handles
    ]
    alone, main = copy.copy(model), copy.copy(initialiser)
    alone.subgraphs, main.outputs = [main], [write.inputs[1] for write in writes]
    try:
        interpreter = open_interpreter(flatbuffer.serialised(alone))
        interpreter.allocate_tensors()
        interpreter.invoke()
        for write in writes:
            yield handles[initialiser, write.inputs[0]], interpreter.get_tensor(write.inputs[1])
    except (RuntimeError, ValueError) as error:
        message = f"LiteRT cannot run the CALL_ONCE that initialises the model's variables: {gist(error)}"
        raise ModelkilnError("unsupported_op", message, USE_ITS_SOURCE) from error
