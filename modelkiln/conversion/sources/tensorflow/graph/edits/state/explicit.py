"""Cut a graph down to what inference computes, with a placeholder and a result for each piece of state."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import tensorflow as tf

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.conversion.core.state import State, state_names
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.edits.freezing import inference_part
from modelkiln.conversion.sources.tensorflow.graph.edits.state.shapes import (
    Sizes,
    declared_sizes,
    placeholder_for,
    with_changing_axes,
)
from modelkiln.conversion.sources.tensorflow.graph.edits.state.versions import Versions
from modelkiln.conversion.sources.tensorflow.graph.reading.graph_def import mend_references
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import stateful_model
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.loops import arguments_behind, variables_behind
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    data_inputs,
    make_constant,
    make_node,
    node_name,
    port,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import BRANCHES, WHILES
from modelkiln.conversion.sources.tensorflow.graph.structure.variable_uses import functions_of, writers


@dataclass(frozen=True)
class SavedVariables:
    """What a format knows about a graph's variables, by node."""

    value: Callable[[str], Array]
    label: Callable[[str], str]  # The name that its author knows it by.
    constant: Collection[str] = ()  # Those whose writes are not to be followed.


@dataclass(frozen=True)
class Inference:
    """What computes a graph's outputs and its next state. Its other variables have yet to be frozen."""

    graph: Graph
    # By variable. The names of each piece's input and output are those of its nodes too.
    state: Mapping[str, State] = field(default_factory=dict)
    rewritten: frozenset[str] = frozenset()  # The nodes whose results the upload does not have.
    edits: Collection[Edit] = ()


def with_explicit_state(
    graph: Graph, outputs: Collection[str], updates: Collection[str], saved: SavedVariables, taken: Collection[str]
) -> Inference:
    """The inference graph for a run of `outputs` and of the nodes in `updates`. No state gets a name in `taken`."""
    running = graph.pruned([*outputs, *updates])
    written = {name: nodes for name, nodes in writers(running).items() if name not in saved.constant}
    if graph.ancestors(outputs).isdisjoint(written):
        return Inference(inference_part(graph, outputs))
    names = dict(zip(written, state_names(map(saved.label, written), {*taken, *graph.nodes}), strict=True))
    pieces: dict[str, State] = {}
    declared: dict[str, Sizes] = {}
    # A variable that only feeds another comes into view once that one's writes are formulas.
    ends = list(outputs)
    while found := running.ancestors(ends).intersection(written).difference(pieces):
        for name in sorted(found):
            initial = saved.value(name)
            pieces[name] = State(*names[name], initial, list(initial.shape))
            declared[name] = declared_sizes(graph.nodes[name], [graph.nodes[each] for each in written[name]], initial)
            _thread(running, name, saved.label(name), pieces[name], declared[name], outputs)
            ends.append(pieces[name].output)

    needed = _needed(running, outputs, pieces.values())
    state = {name: pieces[name] for name in sorted(pieces, key=saved.label) if f"{pieces[name].input}:0" in needed}
    _refuse_other_types({saved.label(name): piece for name, piece in state.items()})
    for piece in (piece for name, piece in pieces.items() if name not in state):
        running.put(make_constant(piece.input, piece.initial))  # A branch may still take it, and ignore it.
    running = inference_part(running, [*outputs, *(piece.output for piece in state.values())])
    mend_references(running)
    state = with_changing_axes(running, state, declared)
    for piece in state.values():
        running.put(placeholder_for(piece))
    rewritten = (running.nodes.keys() - graph.nodes.keys()).union(*written.values())
    idle = sorted(saved.label(name) for name in written if name not in state)
    return Inference(running, state, frozenset(rewritten), _about_idle(idle))


def _thread(graph: Graph, variable: str, label: str, piece: State, sizes: Sizes, outputs: Collection[str]) -> None:
    fetched = set(map(node_name, outputs))
    if variable in fetched:
        why = "It is an output itself, and the graph does not say whether that is before or after it is written."
        raise stateful_model([label], why, "Name the tensor that is assigned to it in `outputs`.")
    graph.put(placeholder := placeholder_for(piece))
    dtype = placeholder.attr["dtype"].type
    versions = Versions(graph, label, tf.as_dtype(dtype), sizes, graph.nodes[variable].op == "VarHandleOp")
    last = versions.thread(graph.scope(), variable, piece.input, fetched)
    graph.put(make_node(piece.output, "Identity", [last], T=dtype))


def _needed(graph: Graph, outputs: Collection[str], pieces: Collection[State]) -> set[str]:
    """The tensors that the outputs depend on, in this call or by way of the state in an earlier one."""
    earlier = {f"{piece.input}:0": [f"{piece.output}:0"] for piece in pieces}

    def sources(tensor: str) -> list[str]:
        node = graph.producer(tensor)
        inputs, functions = data_inputs(node), functions_of(graph, node)
        if node.op in BRANCHES:
            used = {at + 1 for function in functions for at in arguments_behind(function, [port(tensor)])}
            return [inputs[at] for at in (0, *used)]
        if node.op in WHILES:
            deciding = arguments_behind(graph.functions[node.attr["cond"].func.name], [0])
            return [inputs[at] for at in variables_behind(graph, node, {port(tensor), *deciding})]
        return earlier.get(tensor, inputs)

    return reach(outputs, sources)


def _refuse_other_types(pieces: Mapping[str, State]) -> None:
    if odd := {label: piece.initial.dtype for label, piece in pieces.items() if piece.initial.dtype.kind not in "biuf"}:
        types = listed(dict.fromkeys(tf.as_dtype(dtype).name for dtype in odd.values()))
        hint = "Keep it as float16, float32, float64, integers or booleans, and save the model again."
        raise stateful_model(odd, f"State cannot be of the type {types}.", hint)


def _about_idle(labels: list[str]) -> list[Edit]:
    summary = f"The model writes {listed(labels)}, which is not state: no output depends on what a call leaves there."
    return [Edit.checked("state", summary, "The original goes on writing it.", labels)] if labels else []
