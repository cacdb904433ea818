"""Replace the reads and writes of variables with tensors that are handed on, through loops and branches too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer
from modelkiln.conversion.sources.tensorflow.tflite.editing import Editor
from modelkiln.conversion.sources.tensorflow.tflite.handles import Access, Variable
from modelkiln.conversion.sources.tensorflow.tflite.recurrent import recurrent_layers
from modelkiln.conversion.sources.tensorflow.tflite.stored_values import copy_stored, grid_of, unquantised

_Values = dict[Variable, int]  # The tensor that holds each variable's value at some point of a subgraph.


@dataclass(frozen=True, eq=False)
class Carried:
    """Something that LiteRT keeps between calls, as the first subgraph's tensors for it before and after a call."""

    name: str
    before: int
    after: int
    initial: Array | None
    shapes: Sequence[list[int]] = ()  # Those that it is read and written with. -1 is a free size.


def thread_variables(model: Any, accesses: Sequence[Access], initial: Mapping[Variable, Array]) -> list[Carried]:
    """Remove these accesses. The tensors that take their place are not yet among the model's inputs and outputs."""
    main, by_variable = model.subgraphs[0], dict[Variable, list[Access]]()
    for access in accesses:
        by_variable.setdefault(access.variable, []).append(access)
    shapes = {variable: [flatbuffer.sizes_of(each.tensor) for each in own] for variable, own in by_variable.items()}
    before: _Values = {}
    for variable, own in by_variable.items():
        # With the quantisation of the first read, that read needs no operator.
        model_tensor = next((each for each in own if not each.is_write), own[0]).tensor
        shape = initial[variable].shape if variable in initial else flatbuffer.numbers(model_tensor.shape)
        before[variable] = Editor(model, main).tensor_like(model_tensor, shape)
    after = _Threader(model, accesses).through(main, before)
    return [
        Carried(variable.name, before[variable], after[variable], initial.get(variable), shapes[variable])
        for variable in by_variable
    ]


class _Threader:
    def __init__(self, model: Any, accesses: Sequence[Access]) -> None:
        self._model, self._accesses = model, {access.operator: access for access in accesses}
        # A fused layer writes over these, so they cannot stand for a variable.
        self._overwritten = {(layer.subgraph, each) for layer in recurrent_layers(model) for each in layer.states()}

    def through(self, subgraph: Any, values: _Values, *, quantised: bool = True) -> _Values:
        """Thread the values through a subgraph, and return what they are at its end, each in a tensor of its own."""
        values = dict(values)
        for kind, operator in flatbuffer.operators_in(self._model, subgraph):
            editor = Editor(self._model, subgraph, operator)
            if access := self._accesses.get(operator):
                (self._write if access.is_write else self._read)(editor, access, values)
                editor.remove_place()
            elif kind in flatbuffer.CONTROL:
                self._call(editor, kind, values)
        end = Editor(self._model, subgraph)
        made = {number for operator in subgraph.operators or () for number in flatbuffer.numbers(operator.outputs)}
        spare = made - set(flatbuffer.numbers(subgraph.outputs))
        for variable, number in values.items():
            plain = number if quantised else unquantised(end, number)
            if plain == number and number not in spare:
                plain = copy_stored(end, number)
            values[variable] = plain
            spare.discard(number)
        return values

    def _write(self, editor: Editor, write: Access, values: _Values) -> None:
        is_overwritten = (write.subgraph, write.number) in self._overwritten
        values[write.variable] = copy_stored(editor, write.number) if is_overwritten else write.number

    def _read(self, editor: Editor, read: Access, values: _Values) -> None:
        subgraph, source, result = read.subgraph, values[read.variable], read.number
        needs_its_own = result in flatbuffer.numbers(subgraph.outputs) or (subgraph, result) in self._overwritten
        if needs_its_own or grid_of(subgraph.tensors[source]) != grid_of(read.tensor):
            copy_stored(editor, source, result)
            return
        for operator in subgraph.operators:
            operator.inputs = [source if each == result else each for each in flatbuffer.numbers(operator.inputs)]

    def _call(self, editor: Editor, kind: str, values: _Values) -> None:
        """Hand a loop or a branch the variables that it uses, as plain integers, which tf2onnx does not dequantise."""
        operator, bodies = editor.place, flatbuffer.bodies_of(self._model, editor.place)
        used = list(dict.fromkeys(access.variable for body in bodies for access in self._accesses_in(body)))
        if kind == "WHILE" and (
            names := [each.variable.name for each in self._accesses_in(bodies[0]) if each.is_write]
        ):
            message = f"The condition of a WHILE assigns {listed(dict.fromkeys(names))}, which cannot be converted."
            raise ModelkilnError("unsupported_op", message, "Move the assignment into the loop's body.")
        if not used:
            return
        given = [unquantised(editor, values[variable]) for variable in used]
        tensors = [editor.subgraph.tensors[number] for number in given]
        for body in bodies:
            inputs = [Editor(self._model, body).tensor_like(tensor) for tensor in tensors]
            body.inputs = [*flatbuffer.numbers(body.inputs), *inputs]
            results = self.through(body, dict(zip(used, inputs, strict=True)), quantised=False)
            if kind == "IF" or body is bodies[1]:
                body.outputs = [*flatbuffer.numbers(body.outputs), *results.values()]
        values |= {variable: editor.tensor_like(tensor) for variable, tensor in zip(used, tensors, strict=True)}
        operator.inputs = [*flatbuffer.numbers(operator.inputs), *given]
        operator.outputs = [*flatbuffer.numbers(operator.outputs), *(values[variable] for variable in used)]

    def _accesses_in(self, subgraph: Any) -> list[Access]:
        """Those of a subgraph and of the subgraphs that it calls."""
        accesses = []
        for kind, operator in flatbuffer.operators_in(self._model, subgraph):
            if operator in self._accesses:
                accesses.append(self._accesses[operator])
            for body in flatbuffer.bodies_of(self._model, operator) if kind in flatbuffer.CONTROL else ():
                accesses += self._accesses_in(body)
        return accesses
