"""Find the resource variable that each read and write of a TFLite model concerns."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer
from modelkiln.conversion.sources.tensorflow.tflite.selection import USE_ITS_SOURCE

_Tensor = tuple[Any, int]  # Its subgraph and its number there.


class Variable(NamedTuple):
    """A resource variable, as LiteRT tells them apart."""

    container: bytes
    shared_name: bytes

    @property
    def name(self) -> str:
        return self.shared_name.decode(errors="replace")


class Access(NamedTuple):
    """One READ_VARIABLE or ASSIGN_VARIABLE."""

    variable: Variable
    is_write: bool
    operator: Any
    subgraph: Any

    @property
    def number(self) -> int:
        """The number of the tensor that takes or gives the value."""
        return int(self.operator.inputs[1] if self.is_write else self.operator.outputs[0])

    @property
    def tensor(self) -> Any:
        return self.subgraph.tensors[self.number]


def unshare_subgraphs(model: Any) -> None:
    """Give each loop and branch subgraphs of its own, since two that share one may hand it different variables."""
    called: set[int] = set()

    def visit(callers: list[int], subgraph: Any) -> None:
        for kind, operator in flatbuffer.operators_in(model, subgraph):
            for field, number in flatbuffer.called_subgraphs(operator).items() if kind in flatbuffer.CONTROL else ():
                if number in callers:
                    message = f"A subgraph calls itself through {kind}, which an ONNX model cannot do."
                    raise ModelkilnError("unsupported_op", message, USE_ITS_SOURCE)
                body = model.subgraphs[number]
                if number in called:
                    model.subgraphs.append(body := copy.deepcopy(body))
                    body.name = f"copy_{len(model.subgraphs)}".encode()
                    setattr(operator.builtinOptions, field, len(model.subgraphs) - 1)
                called.add(number)
                visit([*callers, number], body)

    visit([0], model.subgraphs[0])


def accesses_of(model: Any) -> list[Access]:
    """Every read and write. Refuses one whose variable is chosen as the model runs."""
    handles, accesses = _handles(model), []
    for kind, operator, subgraph in flatbuffer.operators_of(model):
        if kind not in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            continue
        variables = handles[subgraph, operator.inputs[0]]
        if len(variables) != 1:
            place = flatbuffer.name_of(subgraph.tensors[operator.inputs[0]])[:80]
            message = f"{kind} at {place} cannot be converted: its variable is chosen only as the model runs."
            raise ModelkilnError("unsupported_op", message, USE_ITS_SOURCE, operators={kind: [place]})
        accesses.append(Access(next(iter(variables)), kind == "ASSIGN_VARIABLE", operator, subgraph))
    return accesses


def _handles(model: Any) -> dict[_Tensor, set[Variable]]:
    """The variables that each handle may stand for, followed into and out of loops and branches."""
    handles, links = defaultdict[_Tensor, set[Variable]](set), list(_links(model))
    for kind, operator, subgraph in flatbuffer.operators_of(model):
        if kind == "VAR_HANDLE":
            options = operator.builtinOptions
            handles[subgraph, operator.outputs[0]].add(Variable(options.container or b"", options.sharedName or b""))
    while growing := [(old, new) for old, new in links if not handles[old] <= handles[new]]:
        for old, new in growing:
            handles[new] |= handles[old]
    return handles


def _links(model: Any) -> Iterator[tuple[_Tensor, _Tensor]]:
    """Each pair of tensors of which a loop or a branch hands the first on as the second."""

    def tensors(subgraph: Any, numbers: Any) -> list[_Tensor]:
        return [(subgraph, number) for number in flatbuffer.numbers(numbers)]

    for kind, operator, subgraph in flatbuffer.operators_of(model):
        if kind not in flatbuffer.CONTROL:
            continue
        given, results = tensors(subgraph, operator.inputs), tensors(subgraph, operator.outputs)
        bodies = flatbuffer.bodies_of(model, operator)
        if kind == "IF":
            pairs = [(given[1:], tensors(body, body.inputs)) for body in bodies]
            pairs += [(tensors(body, body.outputs), results) for body in bodies]
        else:
            takers = [results, *(tensors(body, body.inputs) for body in bodies)]
            pairs = [(old, new) for old in (given, tensors(bodies[1], bodies[1].outputs)) for new in takers]
        for old, new in pairs:
            yield from zip(old, new, strict=False)
