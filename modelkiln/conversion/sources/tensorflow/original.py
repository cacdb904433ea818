"""The original for every TensorFlow format but TFLite."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import tensorflow as tf

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.report import Dimension, TensorSpec
from modelkiln.conversion.core.original import InputFacts, Original, Untouched
from modelkiln.conversion.core.runner import Intermediate
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.state import State
from modelkiln.conversion.core.tensors import Array, Tensors
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.analysis.table_inputs import lookups_of
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import shape_of
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import RANDOM, WHILES
from modelkiln.conversion.sources.tensorflow.properties import (
    compared_constants,
    exposable_tensors,
    output_shape_inputs,
    rounding_of,
    upstream_tensors,
)


class GraphRunner(Protocol):
    """A restored graph or a Keras model, run by the names that its tensors have in the frozen graph."""

    def run(self, tensors: Sequence[str], feed: Mapping[str, Array]) -> list[Array]:
        """Fetch these tensors. Raises `RunError`."""

    def reset(self) -> None:
        """Go back to the saved state."""


LoadUntouched = Callable[[], GraphRunner | None]


@dataclass(frozen=True)
class _ByPublicNames:
    """A graph's runner that takes the names of the result's inputs and outputs."""

    runner: GraphRunner
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]

    def reset(self) -> None:
        self.runner.reset()

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        fed = {self.inputs.get(name, name): array for name, array in feed.items()}
        return dict(zip(names, self.runner.run([self.outputs.get(name, name) for name in names], fed), strict=True))


class TensorFlowOriginal(Original):
    """The upload, run by `runner`. The frozen graph gives only names and facts, and none of the results."""

    def __init__(
        self,
        runner: GraphRunner,
        frozen: Frozen,
        saved_shapes: Mapping[str, list[Dimension]],
        load_untouched: LoadUntouched = lambda: None,
    ) -> None:
        graph, nodes = frozen.graph, frozen.graph.all_nodes()
        self._runner, self._outputs, self._load_untouched = runner, frozen.outputs, load_untouched
        self._inputs = {name: f"{node}:0" for name, node in frozen.inputs.items()}
        inputs = [_spec(graph, name, tensor) for name, tensor in self._inputs.items()]
        self.signature = Signature(
            inputs,
            [_spec(graph, name, tensor) for name, tensor in self._outputs.items()],
            saved_shapes=saved_shapes,
            state=[_with_batch_axis(piece, inputs) for piece in frozen.state],
        )
        self.rounding = rounding_of(frozen)
        self.input_facts = InputFacts(
            compared_constants(frozen),
            output_shapes=output_shape_inputs(frozen),
            lookups=lookups_of(graph, frozen.inputs, frozen.tables),
        )
        self.random_operators = [f"{node.op} at {node.name}" for node in nodes if node.op in RANDOM]
        # A loop could run for the whole time limit on inputs that were only guessed at.
        self.may_run_during_export = not any(node.op in ("LoopCond", *WHILES) for node in nodes)
        self._exposable = exposable_tensors(frozen)
        self._upstream = {name: upstream_tensors(graph, at, self._exposable) for name, at in self._outputs.items()}

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        return _ByPublicNames(self._runner, self._inputs, self._outputs).run(feed, names)

    def reset(self) -> None:
        self._runner.reset()

    def untouched(self) -> Untouched | None:
        runner = self._load_untouched()
        return Untouched(_ByPublicNames(runner, self._inputs, self._outputs)) if runner else None

    def intermediates(self) -> Mapping[str, str]:
        return self._exposable

    def upstream_of(self, output: str) -> Sequence[Intermediate]:
        return self._upstream[output]


def _with_batch_axis(piece: State, inputs: Sequence[TensorSpec]) -> State:
    """The piece, with its rows on the first axis of the size of a fixed batch. The check shows whether they are."""
    batch = next((spec.shape[0] for spec in inputs if spec.shape), None)
    return replace(piece, batch_axis=piece.shape.index(batch)) if batch in piece.shape else piece


def _spec(graph: Graph, name: str, tensor: str) -> TensorSpec:
    node, dtype = graph.producer(tensor), tf.as_dtype(graph.dtype(tensor))
    if dtype in (tf.resource, tf.variant) or dtype.is_quantized:
        message = f"{name} is a {dtype.name} tensor, which an ONNX model cannot take or give."
        raise ModelkilnError("invalid_options", message, "Name a tensor of numbers or strings in its place.")
    shape = shape_of(node.attr["shape"].shape) if node.op == "Placeholder" else graph.stated_shapes.get(tensor)
    return TensorSpec(name=name, dtype="float32" if dtype == tf.bfloat16 else dtype.name, shape=shape)
