"""One export of a source, made ready to be checked and delivered."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from modelkiln.contract.report import ModelFigures, Optimisation
from modelkiln.contract.steps import METADATA_PREFIX
from modelkiln.contract.versions import library_versions
from modelkiln.conversion.check.reference import Trial
from modelkiln.conversion.check.trials.input_usage import Usage, usages
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.operators import random_nodes
from modelkiln.conversion.passes import tidy
from modelkiln.conversion.passes.constant_folding import optimised
from modelkiln.conversion.passes.free_batch import Layouts, free_batch
from modelkiln.conversion.passes.image_cast import cast_images_first
from modelkiln.conversion.passes.shape_inference import complete_ranks, declare_outputs, forget_shapes, infer_shapes
from modelkiln.conversion.sources.interface import Effort, RunError, Shapes, Source, Tensors

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finished:
    """A model as it would be delivered."""

    model: ir.Model
    path: Path


class Candidate:
    """Inner tensors are exposed in the same export as the result, so that probing them examines the result."""

    def __init__(self, source: Source, shapes: InputShapes, opset: int, effort: Effort, exposed: Sequence[str]) -> None:
        export = source.export(shapes.shapes, opset, effort, exposed)
        self._model = export.model
        self._unoptimised = (export.unoptimised or export.model.clone()) if effort is Effort.OPTIMISED else None
        self._outputs = [spec.name for spec in source.outputs]
        self._claimed = {str(value.name): value.shape for value in self._model.graph.outputs}
        self._shapes, self._effort = shapes, effort
        self._probe_count = len(exposed)
        self.decisions: list[str] = []
        self.layouts: Layouts = {}
        self.batch_obstacle: str | None = None
        self.literal = self._model  # With its batch freed, but with every node that the export made.

    def rewrite(self, *, for_an_engine: bool = False) -> None:
        model, shapes = self._model, self._shapes
        tidy.lift_constants(model)
        if shapes.own_batch:
            freed = free_batch(model, shapes.shapes, shapes.own_batch, shapes.free_sizes)
            model, self.layouts, self.batch_obstacle = freed.model, freed.layouts, freed.obstacle
        tidy.prune(model)
        tidy.lower_ir_version(model)
        infer_shapes(model, shapes.shapes)
        self.literal = self._model = model
        if self._effort is Effort.OPTIMISED:
            self._model = optimised(model)
        if self._effort is not Effort.LITERAL or for_an_engine:
            self.decisions = cast_images_first(self._model)

    def usages(self) -> dict[str, Usage]:
        return usages(self._model)

    def random_operators(self) -> list[str]:
        return random_nodes(self._model)

    def ignored_inputs(self) -> list[str]:
        return [str(value.name) for value in self._model.graph.inputs if not (value.uses() or value.is_graph_output())]

    @cached_property
    def with_probes(self) -> Path:
        return onnx_files.save_draft(self._model)

    def finished(self, shapes: Shapes, trials: Sequence[Trial]) -> Finished:
        """The model with these input shapes."""
        model = self._model.clone()
        model.graph.outputs[:] = model.graph.outputs[: len(self._outputs)]
        tidy.prune(model)
        infer_shapes(model, shapes)
        if (
            self._effort is Effort.OPTIMISED and self._shapes.new_batch
        ):  # What follows from the batch is constant again.
            model = optimised(model)
            infer_shapes(model, shapes)
        if trials:
            complete_ranks(model, {name: array.shape for name, array in trials[0].feed.items()})
        seen = [(trial.batch, trial.expected) for trial in trials]
        declare_outputs(model, self._claimed, seen, self._shapes.batch_symbol)
        model.producer_name, model.producer_version = "modelkiln", library_versions()["modelkiln"]
        for key in [key for key in model.metadata_props if key.startswith(METADATA_PREFIX)]:
            del model.metadata_props[key]
        return Finished(model, onnx_files.save_for_delivery(model))

    def optimisation(
        self, finished: Finished, runner: OnnxRunner, feed: Tensors, seconds: float
    ) -> Optimisation | None:
        """`runner` has the finished model, and `feed` suits both that and the original."""
        plain = self._unoptimised
        if plain is None:
            return None
        plain.graph.outputs[:] = plain.graph.outputs[: len(self._outputs)]
        tidy.lower_ir_version(plain)
        forget_shapes(plain, self._shapes.shapes)
        path = onnx_files.save_draft(plain)
        try:
            before = OnnxRunner(path, seconds).latency_ms(feed, self._outputs)
            after = runner.latency_ms(feed, self._outputs)
        except RunError:
            _log.exception("The model could not be timed")
            return None
        return Optimisation(
            before=ModelFigures(
                nodes=_node_count(plain) - self._probe_count, bytes=onnx_files.size_of(path), latency_ms=before
            ),
            after=ModelFigures(
                nodes=_node_count(finished.model), bytes=onnx_files.size_of(finished.path), latency_ms=after
            ),
            timed_shapes={name: list(array.shape) for name, array in feed.items()},
        )


def _node_count(model: ir.Model) -> int:
    return sum(1 for _ in model.graph.all_nodes())
