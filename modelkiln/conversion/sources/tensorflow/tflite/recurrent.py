"""TFLite's fused LSTM and RNN operators: what their operands are, where their state is, and which have no meaning."""

from collections.abc import Iterator
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer

# A gate (input, forget, cell or output) has weights w for x, a for the auxiliary input, r for the last result h and
# p for the cell state c; a bias b; and the scale n of its layer norm. A plain RNN counts as having only a cell gate.
_LSTM = "w_i w_f w_c w_o r_i r_f r_c r_o p_i p_f p_o b_i b_f b_c b_o projection projection_bias"
_AUXILIARY, _RNN = "a_i a_f a_c a_o", "w_c r_c b_c h"


def _backward(names: str) -> str:
    return " ".join(f"backward/{name}" for name in names.split())


_OPERANDS = {
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), f"x {_LSTM} h c n_i n_f n_c n_o"),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"), f"x {_RNN}"),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (
        f"x {_LSTM} {_backward(_LSTM)} h c {_backward('h c')} auxiliary {_AUXILIARY} {_backward(_AUXILIARY)}"
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": f"x {_RNN} {_backward(_RNN)} auxiliary a_c {_backward('a_c')}",
}
KINDS = frozenset(_OPERANDS)
SEQUENCES, STATES = ("x", "auxiliary"), ("h", "c")
_ACTIVATIONS: dict[int, str] = {
    number: name for name, number in vars(schema.ActivationFunctionType).items() if name.isupper()
}
_INTERMEDIATES = 5  # Of the integer kernel that converters write: one for each gate, and the result before projection.


class RecurrentLayer(flatbuffer.Layer):
    """One fused operator."""

    @property
    def options(self) -> Any:
        return self.operator.builtinOptions

    @property
    def activation(self) -> str:
        return _ACTIVATIONS.get(getattr(self.options, "fusedActivationFunction", 0), "unknown")

    @property
    def is_time_major(self) -> bool:
        return bool(getattr(self.options, "timeMajor", False))

    @property
    def is_integer(self) -> bool:
        return bool(self.subgraph.tensors[self.operator.inputs[0]].type != schema.TensorType.FLOAT32)

    @property
    def roles(self) -> list[str]:
        """What each of its inputs is, in either direction."""
        return [name.removeprefix("backward/") for name in _OPERANDS[self.kind].split()][: len(self.operator.inputs)]

    def directions(self) -> list[dict[str, int]]:
        """The tensors that the forward pass reads, by role; and those of the backward pass, if there is one."""
        named = zip(_OPERANDS[self.kind].split(), self.operator.inputs, strict=False)
        present = {name: int(number) for name, number in named if number >= 0}
        forward = {name: number for name, number in present.items() if "/" not in name}
        backward = {name.partition("/")[2]: number for name, number in present.items() if "/" in name}
        if not backward:
            return [forward]
        if "auxiliary" in forward and "a_c" not in forward:  # Without weights of its own, it is the backward input.
            return [forward, backward | {"x": forward.pop("auxiliary")}]
        return [forward, backward | {name: forward[name] for name in SEQUENCES if name in forward}]

    def states(self) -> list[int]:
        return [direction[role] for direction in self.directions() for role in STATES if role in direction]

    def unset_states(self) -> list[int]:
        """The state tensors that neither the caller nor another operator fills. They begin as zeros."""
        filled = {*self.subgraph.inputs, *(number for each in self.subgraph.operators for number in each.outputs)}
        return [number for number in self.states() if number not in filled]

    def kept_states(self) -> list[int]:
        """Those that LiteRT's next call takes as this one leaves them. It works out what is constant only once."""
        fresh = set(self.subgraph.inputs)
        for operator in self.subgraph.operators:
            fresh.update(() if fresh.isdisjoint(operator.inputs) else operator.outputs)
        return [number for number in self.states() if number not in fresh]

    @property
    def takes_one_step(self) -> bool:
        sizes = flatbuffer.sizes_of(self.subgraph.tensors[self.operator.inputs[0]])
        return len(sizes) == 2 or (len(sizes) == 3 and sizes[0 if self.is_time_major else 1] == 1)


def recurrent_layers(model: Any) -> list[RecurrentLayer]:
    return [RecurrentLayer(*entry) for entry in flatbuffer.operators_of(model) if entry[0] in KINDS]


def inner_tensors(model: Any) -> list[Any]:
    """The weights, states and intermediates of the layers, which no other operator's handler sees."""
    return [
        layer.subgraph.tensors[number]
        for layer in recurrent_layers(model)
        for number in (
            *layer.unset_states(),
            *(() if layer.operator.intermediates is None else layer.operator.intermediates),
            *(each for each in layer.operator.inputs if flatbuffer.is_constant(model, layer.subgraph.tensors[each])),
        )
    ]


def obstacles(model: Any) -> Iterator[tuple[RecurrentLayer, str]]:
    """Each layer that cannot be converted, with the reason."""
    for layer in recurrent_layers(model):
        is_lstm, intermediates = layer.kind.endswith("LSTM"), layer.operator.intermediates
        rows = flatbuffer.sizes_of(layer.subgraph.tensors[layer.operator.inputs[0]])[:1]
        if getattr(layer.options, "kernelType", None) == schema.LSTMKernelType.BASIC:
            yield layer, "it asks for the basic kernel of TFLite's first converter"
        elif layer.activation in ("SIGN_BIT", "unknown") or (is_lstm and layer.activation == "NONE"):
            yield layer, f"its activation is {layer.activation}"  # Without one, LiteRT's LSTM reads stale memory.
        elif layer.is_integer and (not is_lstm or intermediates is None or len(intermediates) != _INTERMEDIATES):
            yield layer, "it is quantised, but not as an LSTM with eight-bit results and sixteen-bit gates"
        elif layer.subgraph is not model.subgraphs[0] and layer.kept_states():
            yield layer, "it keeps its state from one run of a loop body or branch to the next"
        elif is_lstm and getattr(layer.options, "mergeOutputs", False) and not layer.is_time_major and rows != [1]:
            yield layer, "with merged outputs and the batch first, LiteRT reads past its state after the first example"
        elif layer.kind == "BIDIRECTIONAL_SEQUENCE_RNN" and (fault := _fault_in_both_ways(layer)):
            yield layer, fault


def _fault_in_both_ways(layer: RecurrentLayer) -> str | None:
    """How LiteRT's bidirectional RNN departs from its own definition, so that the layer has two meanings."""
    forward, backward = layer.directions()
    if layer.is_time_major and layer.subgraph.tensors[forward["w_c"]].type in flatbuffer.EIGHT_BIT:
        return "with eight-bit weights and time first, LiteRT runs over the sequence once for each of its steps"
    if not layer.is_time_major and forward["x"] != backward["x"]:
        return "with the batch first, LiteRT ignores the input of its backward pass"
    return None
