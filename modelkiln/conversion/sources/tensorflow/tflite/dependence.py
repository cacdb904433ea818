"""Find the tensors of a TFLite subgraph on whose values some others depend."""

from collections.abc import Iterable
from typing import Any

from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer, recurrent


def needed_for(model: Any, subgraph: Any, results: Iterable[int]) -> set[int]:
    """These tensors and all that they are computed from. A loop's or a branch's results are followed one by one."""
    needed = set(results)
    for kind, operator in reversed(flatbuffer.operators_in(model, subgraph)):
        inputs, outputs = flatbuffer.numbers(operator.inputs), flatbuffer.numbers(operator.outputs)
        if kind in recurrent.KINDS:  # It writes over its states.
            outputs += recurrent.RecurrentLayer(kind, operator, subgraph).states()
        if not (wanted := {position for position, number in enumerate(outputs) if number in needed}):
            continue
        if kind == "IF":
            bodies = flatbuffer.bodies_of(model, operator)
            inputs = [inputs[0], *(inputs[1 + at] for body in bodies for at in _arguments(model, body, wanted))]
        elif kind == "WHILE":
            condition, body = flatbuffer.bodies_of(model, operator)
            wanted |= _arguments(model, condition, {0})
            while further := _arguments(model, body, wanted) - wanted:
                wanted |= further
            inputs = [inputs[position] for position in wanted]
        needed.update(inputs)
    return needed


def _arguments(model: Any, body: Any, results: set[int]) -> set[int]:
    """The positions of the inputs that a subgraph needs for the outputs at these positions."""
    needed = needed_for(model, body, (int(body.outputs[position]) for position in results))
    return {position for position, number in enumerate(flatbuffer.numbers(body.inputs)) if number in needed}
