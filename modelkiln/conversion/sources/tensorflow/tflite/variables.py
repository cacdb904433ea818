"""Remove a TFLite model's resource variables. Those that are only read become constants, and the others tensors."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer
from modelkiln.conversion.sources.tensorflow.tflite.editing import fill
from modelkiln.conversion.sources.tensorflow.tflite.handles import Access, Variable, accesses_of, unshare_subgraphs
from modelkiln.conversion.sources.tensorflow.tflite.interpreter import open_interpreter
from modelkiln.conversion.sources.tensorflow.tflite.selection import USE_ITS_SOURCE, keep_subgraphs_of
from modelkiln.conversion.sources.tensorflow.tflite.variable_threading import Carried, thread_variables

_REAL_TYPES = {"BOOL", "UINT16", "UINT32", "UINT64", *(flatbuffer.TYPE_NAMES[each] for each in flatbuffer.NUMPY_TYPES)}


@dataclass(frozen=True)
class Variables:
    """What became of a model's variables."""

    frozen: list[str] = field(default_factory=list)  # The names of those that are only read.
    written: list[Carried] = field(default_factory=list)
    # For each tensor of the first subgraph that has free sizes and is assigned, the shape that it is read back with.
    read_shapes: dict[int, list[int]] = field(default_factory=dict)


def remove_variables(model: Any) -> Variables:
    if not any(kind == "VAR_HANDLE" for kind, _, _ in flatbuffer.operators_of(model)):
        return Variables()
    unshare_subgraphs(model)
    initialisers, every = _initialisers(model), accesses_of(model)
    values = dict(pair for subgraph in initialisers for pair in _first_values(model, subgraph, every))
    accesses = [access for access in every if access.subgraph not in initialisers]
    written = {access.variable for access in accesses if access.is_write}
    constant = [access for access in accesses if access.variable not in written]
    if unset := [access.variable.name for access in constant if access.variable not in values]:
        raise no_first_value(unset)
    for read in constant:
        fill(model, read.tensor, values[read.variable])
        read.subgraph.operators.remove(read.operator)
    changing = [access for access in accesses if access.variable in written]
    _refuse_other_types(changing)
    read_shapes = dict(_read_shapes(model, changing))
    carried = thread_variables(model, changing, values)
    _remove_handles(model)
    return Variables(list(dict.fromkeys(read.variable.name for read in constant)), carried, read_shapes)


def no_first_value(names: Sequence[str]) -> ModelkilnError:
    message = (
        f"READ_VARIABLE reads {listed(dict.fromkeys(names))} before anything is assigned: no CALL_ONCE gives a first "
        "value, so another signature would have to run first."
    )
    return ModelkilnError("unsupported_op", message, USE_ITS_SOURCE)


def _refuse_other_types(accesses: list[Access]) -> None:
    for access in accesses:
        if (name := flatbuffer.TYPE_NAMES.get(access.tensor.type, "an unknown type")) not in _REAL_TYPES:
            message = f"The variable {access.variable.name} holds {name}, which cannot be converted to state."
            raise ModelkilnError(
                "unsupported_op", message, "Change the model so that the variable holds integers or real numbers."
            )


def _initialisers(model: Any) -> list[Any]:
    calls = (operator for kind, operator, _ in flatbuffer.operators_of(model) if kind == "CALL_ONCE")
    return [model.subgraphs[call.builtinOptions.initSubgraphIndex] for call in calls]


def _first_values(model: Any, initialiser: Any, accesses: list[Access]) -> Iterator[tuple[Variable, Array]]:
    """What an initialising subgraph assigns. LiteRT runs it, since it may first dequantise a weight."""
    writes = [access for access in accesses if access.is_write and access.subgraph is initialiser]
    alone, main = copy.copy(model), copy.copy(initialiser)
    alone.subgraphs, main.outputs = [main], [write.number for write in writes]
    try:
        interpreter = open_interpreter(flatbuffer.serialised(alone))
        interpreter.allocate_tensors()
        interpreter.invoke()
        for write in writes:
            yield write.variable, np.asarray(interpreter.get_tensor(write.number))
    except (RuntimeError, ValueError) as error:
        message = f"LiteRT cannot run the CALL_ONCE that initialises the model's variables: {gist(error)}"
        raise ModelkilnError("unsupported_op", message, USE_ITS_SOURCE) from error


def _read_shapes(model: Any, accesses: list[Access]) -> Iterator[tuple[int, list[int]]]:
    shapes = {read.variable: flatbuffer.numbers(read.tensor.shape) for read in accesses if not read.is_write}
    for write in (access for access in accesses if access.is_write and access.subgraph is model.subgraphs[0]):
        if -1 in flatbuffer.sizes_of(write.tensor) and shapes.get(write.variable):
            yield write.number, shapes[write.variable]


def _remove_handles(model: Any) -> None:
    for kind, operator, subgraph in list(flatbuffer.operators_of(model)):
        if kind == "VAR_HANDLE":  # Loops and branches still hand it round, so it has to be something.
            fill(model, subgraph.tensors[operator.outputs[0]], np.zeros((), np.int32))
        if kind in ("VAR_HANDLE", "CALL_ONCE"):
            subgraph.operators.remove(operator)
    keep_subgraphs_of(model, 0)
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors):
        if tensor.type == schema.TensorType.RESOURCE:
            tensor.type, tensor.shape, tensor.shapeSignature = schema.TensorType.INT32, [], None
