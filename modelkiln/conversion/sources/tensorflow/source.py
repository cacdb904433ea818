"""The `Source` that every TensorFlow format ends in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import tensorflow as tf

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.sources.interface import Array, Effort, Export, Shapes, Tensors
from modelkiln.conversion.sources.tensorflow.exporter.export import export
from modelkiln.conversion.sources.tensorflow.exporter.support import choose_opset
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import shape_of
from modelkiln.conversion.sources.tensorflow.properties import exposable_tensors, traits_of


class GraphRunner(Protocol):
    def run(self, tensors: Sequence[str], feed: Mapping[str, Array]) -> list[Array]:
        """Fetch and feed by the frozen graph's tensor names."""


class TensorFlowSource:
    efforts: Sequence[Effort] = tuple(Effort)

    def __init__(
        self,
        frozen: Frozen,
        runner: GraphRunner,
        reference_changes: list[str],
        *,
        offers_frozen_graph: bool,
        cut_name: Callable[[str], str | None] = lambda tensor: tensor,
    ) -> None:
        """`cut_name` gives the name by which `inputs` and `outputs` know a tensor, if they do."""
        # ONNX has one namespace for inputs and outputs.
        self._outputs = {name + "_output" * (name in frozen.inputs): tensor for name, tensor in frozen.outputs.items()}
        self._frozen = replace(frozen, outputs=self._outputs)
        self._runner, self._offers_frozen_graph, self._cut_name = runner, offers_frozen_graph, cut_name
        self.inputs = [self._spec(name, f"{node}:0") for name, node in frozen.inputs.items()]
        self.outputs = [self._spec(name, tensor) for name, tensor in self._outputs.items()]
        self.traits = traits_of(self._frozen)
        self.traits.reference_changes = reference_changes

    def _spec(self, name: str, tensor: str) -> TensorSpec:
        graph = self._frozen.graph
        node, dtype = graph.producer(tensor), tf.as_dtype(graph.dtype(tensor))
        if dtype in (tf.resource, tf.variant) or dtype.is_quantized:
            message = f"{name} is a {dtype.name} tensor, which an ONNX model cannot take or give."
            raise ModelkilnError("invalid_options", message, "Name a tensor of numbers or strings in its place.")
        shape = shape_of(node.attr["shape"].shape) if node.op == "Placeholder" else graph.stated_shapes.get(tensor)
        return TensorSpec(name=name, dtype="float32" if dtype == tf.bfloat16 else dtype.name, shape=shape)

    def choose_opset(self, asked: int | None) -> int:
        return choose_opset(self._frozen, asked, self._cut_name)

    def export(self, shapes: Shapes, opset: int, effort: Effort, exposed: Sequence[str] = ()) -> Export:
        return export(self._frozen, shapes, opset, effort, exposed)

    def run(self, feed: Tensors) -> Tensors:
        return self.run_inner(feed, list(self._outputs), {})

    def run_inner(self, feed: Tensors, names: Sequence[str], forced: Tensors) -> Tensors:
        fed = {f"{self._frozen.inputs[name]}:0": array for name, array in feed.items()}
        results = self._runner.run([self._outputs.get(name, name) for name in names], fed | forced)
        return dict(zip(names, results, strict=True))

    def inner_tensors(self) -> Mapping[str, str]:
        return exposable_tensors(self._frozen)

    def frozen_graph(self) -> bytes | None:
        if not self._offers_frozen_graph or not self._frozen.fits_one_message:
            return None
        content: bytes = self._frozen.standalone().to_proto().SerializeToString(deterministic=True)
        return content
