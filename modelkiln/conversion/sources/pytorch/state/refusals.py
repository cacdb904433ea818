"""Refuse the state that cannot become inputs and outputs."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.sources.pytorch.analysis.dataflow import Call, Dataflow, Value, values_in
from modelkiln.conversion.sources.pytorch.analysis.dependence import Dependence, updated_statistics
from modelkiln.conversion.sources.pytorch.analysis.stale_views import RESHAPES_IN_PLACE
from modelkiln.conversion.sources.pytorch.memory import parts, share_memory

_KEEP_A_TENSOR = (
    "Keep it in a tensor of one rank and type from the start, and save the model again. If the first call is special, "
    "mark it with a bool attribute and save the model with torch.jit.script."
)

_CHANGES_THE_SHAPE = {"resize_", "resize_as_", "set_", *RESHAPES_IN_PLACE} - {"detach_", "requires_grad_"}
_CHANGES_THE_LENGTH = {"Delete", "append", "clear", "extend", "insert", "pop", "remove"}
_TYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
}


def unsupported_state(names: Iterable[str], why: str, hint: str) -> ModelkilnError:
    """The refusal of a model that keeps state in these buffers or attributes."""
    names = list(dict.fromkeys(names))
    message = f"The model keeps state between calls in {listed(names)}, which cannot be converted: {why}."
    return ModelkilnError("unsupported_op", message, hint, state=names)


def may_be_none(name: str) -> ModelkilnError:
    return unsupported_state([name], "it may be None after a call", _KEEP_A_TENSOR)


def varying_kind(name: str) -> ModelkilnError:
    return unsupported_state([name], "its rank or its type differs from call to call", _KEEP_A_TENSOR)


def other_first_value(names: Iterable[str]) -> ModelkilnError:
    why = "it starts as None or with another rank or type, and no tensor in its later form gives the same results"
    return unsupported_state(names, why, _KEEP_A_TENSOR)


def growing_list(name: str) -> ModelkilnError:
    hint = "Keep it in one tensor that grows with torch.cat, and save the model again."
    return unsupported_state([name], "it is a list whose length may change", hint)


def refuse_other_types(name: str, content: Any) -> None:
    for part in parts(content):
        if isinstance(part, torch.Tensor):
            if part.dtype not in _TYPES or part.layout != torch.strided:
                kind = str(part.dtype if part.layout == torch.strided else part.layout).removeprefix("torch.")
                hint = "Keep it in dense tensors of float32 or of integers, and save the model again."
                raise unsupported_state([name], f"an input of the result cannot be {kind}", hint)
        elif not isinstance(part, int | float | None):
            hint = "Keep it in tensors or numbers, or in tuples or lists of those, and save the model again."
            raise unsupported_state([name], f"it holds a {type(part).__name__}", hint)


def refuse_inexact_state(flow: Dataflow, state: Sequence[Value]) -> None:
    """Refuse what the graph shows an exporter to lose, which no number of calls is sure to show."""
    if observers := [value.name for value in state if _is_an_observer(value.name)]:
        hint = "Save what torch.ao.quantization.convert(model.eval()) returns."
        raise unsupported_state(observers, "these are observers for quantisation", hint)
    walk = Dependence(flow, state)
    for value in state:
        refuse_other_types(value.name, flow.stored[value])
        for call in walk.writers[value]:
            _refuse_lost_write(value, call)
    _refuse_varying_lists(flow, state, walk)
    _refuse_shared_memory(flow, state, walk)


def _is_an_observer(name: str) -> bool:
    return "fake_quant" in name or "activation_post_process" in name


def _refuse_lost_write(value: Value, call: Call) -> None:
    if call.operator == "embedding_renorm_":
        hint = "Apply the limit to the whole table once, set max_norm to None, and save the model again."
        raise unsupported_state([value.name], "`max_norm` rewrites the rows that are looked up", hint)
    if updated_statistics(call):
        hint = "Call eval() before saving the model, or set `inference_mode` to true."
        raise unsupported_state([value.name], f"{call.operator} updates it in training mode", hint)
    if "out" in call.arguments and not isinstance(call.node, torch.fx.Node):
        hint = "Write it with copy_(). If that is done only for training, call eval() before saving the model."
        raise unsupported_state([value.name], f"it is the `out` of {call.operator}, which the exporter drops", hint)
    if call.operator in _CHANGES_THE_SHAPE and value.is_tensor and _is_given_whole(call):
        hint = "Assign a new tensor to it, and save the model with torch.jit.script."
        raise unsupported_state([value.name], f"{call.operator} changes its shape in place", hint)


def _is_given_whole(call: Call) -> bool:
    """Whether it takes the buffer itself. Reshaping a view in place leaves the buffer as it is."""
    if isinstance(call.node, torch.fx.Node):
        return bool(call.node.all_input_nodes[0].op == "placeholder")
    return call.node.inputsAt(0).node().kind() in ("prim::GetAttr", "prim::Constant")


def _refuse_varying_lists(flow: Dataflow, state: Sequence[Value], walk: Dependence) -> None:
    """A run shows that a list keeps its length only if every call resizes it in the same way."""
    conditional = [inner for call in flow.graph.calls for block in call.blocks for inner in block.all_calls()]
    for value in (value for value in state if isinstance(flow.stored[value], list)):
        resizing = {id(call) for call in walk.writers[value] if call.operator in _CHANGES_THE_LENGTH}
        if any(
            id(call) in resizing or (call.operator, call.arguments.get("self")) == ("SetAttr", value)
            for call in conditional
        ):
            raise growing_list(value.name)


def _refuse_shared_memory(flow: Dataflow, state: Sequence[Value], walk: Dependence) -> None:
    """Each input of the result has memory of its own, so a write to one would not show in the other."""
    used = set(values_in([call.arguments for call in flow.graph.all_calls()]))
    written = [value for value in flow.stored if walk.writers[value]]
    for one, other in itertools.product(written, (value for value in flow.stored if value in used)):
        if one == other or (one not in state and other not in state):
            continue
        is_shared_later = not walk.owners(one).isdisjoint(walk.owners(other))
        if is_shared_later or share_memory(flow.stored[one], flow.stored[other]):
            hint = "Give each a tensor of its own with clone(), and save the model again."
            raise unsupported_state([one.name, other.name], "they share memory that is written in place", hint)
