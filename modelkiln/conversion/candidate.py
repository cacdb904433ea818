"""One export of a source, made ready to be checked and delivered."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from modelkiln.conversion.input_shapes import InputShapes
from modelkiln.conversion.rewrite import tidy
from modelkiln.conversion.rewrite.batch import free_batch
from modelkiln.conversion.rewrite.operators import random_nodes
from modelkiln.conversion.rewrite.shapes import declare_outputs, infer_shapes
from modelkiln.conversion.sources.interface import Effort, Shapes, Source, too_large
from modelkiln.conversion.validate.reference import Trial
from modelkiln.conversion.validate.usage import Usage, usages


class Candidate:
    """Inner tensors are exposed in the same export as the result, so that probing them examines the result."""

    def __init__(self, source: Source, shapes: InputShapes, opset: int, effort: Effort, exposed: Sequence[str]) -> None:
        self._model = ir.from_proto(source.export(shapes.shapes, opset, effort, exposed))
        self._output_count = len(source.outputs)
        self._claimed = {str(value.name): value.shape for value in self._model.graph.outputs}
        self._shapes, self._effort = shapes, effort

    def rewrite(self) -> None:
        if self._effort is Effort.OPTIMISED:
            tidy.optimise(self._model)
        if self._shapes.own_batch:
            free_batch(self._model, self._shapes.shapes, self._shapes.own_batch)
        tidy.prune(self._model)
        tidy.lower_ir_version(self._model)
        infer_shapes(self._model, self._shapes.shapes)

    def usages(self) -> dict[str, Usage]:
        return usages(self._model)

    def random_operators(self) -> list[str]:
        return random_nodes(self._model)

    def ignored_inputs(self) -> list[str]:
        return [str(value.name) for value in self._model.graph.inputs if not (value.uses() or value.is_graph_output())]

    def with_probes(self) -> onnx.ModelProto:
        return _serialisable(self._model)

    def finished(self, shapes: Shapes, trials: Sequence[Trial]) -> onnx.ModelProto:
        """The model as it would be delivered, with these input shapes."""
        model = self._model.clone()
        model.graph.outputs[:] = model.graph.outputs[: self._output_count]
        (tidy.optimise if self._effort is Effort.OPTIMISED else tidy.prune)(model)
        infer_shapes(model, shapes)
        declare_outputs(
            model, self._claimed, [(trial.batch, trial.expected) for trial in trials], self._shapes.batch_symbol
        )
        return _serialisable(model)


def _serialisable(model: ir.Model) -> onnx.ModelProto:
    proto = ir.to_proto(model)
    try:
        fits = proto.ByteSize() < onnx.checker.MAXIMUM_PROTOBUF
    except EncodeError:
        fits = False
    if not fits:
        raise too_large()
    return proto
