"""One export of a source, taken through the passes and made ready to be checked and delivered."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import REPORT_IT, ModelkilnError, gist
from modelkiln.contract.report import ModelFigures, Optimisation
from modelkiln.contract.steps import METADATA_PREFIX
from modelkiln.contract.versions import library_versions
from modelkiln.conversion.check.trials.graph_constants import GraphConstants, graph_constants, state_constants
from modelkiln.conversion.check.trials.input_usage import Usage, usages
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.batch_axes import Layouts
from modelkiln.conversion.core.data_flow import DataFlow
from modelkiln.conversion.core.errors import ExportError, RunError
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.operators import is_a_decision, random_nodes
from modelkiln.conversion.core.state import after_a_call
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.core.trial import Trial, calls_of
from modelkiln.conversion.passes import (
    OPTIMISATIONS,
    CastImagesFirstPass,
    CompleteRanksPass,
    DeclareOutputShapesPass,
    FreeBatchPass,
    InferShapesPass,
    LiftConstantsPass,
    LowerIrVersionPass,
    RemoveUnusedNodesPass,
    ResetShapesPass,
    RoundingNoisePass,
)
from modelkiln.conversion.sources.interface import Source

IMAGE_CAST = "the early cast of uint8 images"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OnnxFile:
    """A model as it would be delivered, in memory and on disk."""

    model: ir.Model
    path: Path


class Candidate:
    """An export with some of the optional steps.

    Intermediate tensors are exposed in the same export as the result, so that fetching them examines the result.
    """

    def __init__(
        self, source: Source, shapes: InputShapes, opset: int, steps: Collection[str], exposed: Sequence[str]
    ) -> None:
        self.shapes, self._shapes = shapes, shapes.with_state_as_inputs()
        export = source.exporter.export(self._shapes.shapes, opset, steps, exposed)
        self._model, self._steps, self._probe_count = export.model, steps, len(exposed)
        self._optimisations = [make for name, make in OPTIMISATIONS.items() if name in steps]
        self._unoptimised = (export.unoptimised or export.model.clone()) if self._optimisations else None
        self._outputs = [*source.original.signature.output_names, *(piece.output for piece in shapes.state)]
        self._facts = source.original.input_facts
        self._claimed = {str(value.name): value.shape for value in export.model.graph.outputs}
        self.edits, self._branches = list(export.edits), tuple(export.branches)
        self.weight_bytes = onnx_files.weight_bytes(export.model)
        self._before: ModelFigures | None = None
        self.layouts: Layouts = {}
        self.batch_obstacle: str | None = None
        self.literal = self._model  # With its batch freed, but with every node that the export made.

    def apply_passes(self) -> None:
        """Free the batch if it is to be freed, and optimise. Raises `ExportError`."""
        free_batch, image_cast = FreeBatchPass(self._shapes), CastImagesFirstPass()
        self.literal = _apply(
            self._model,
            LiftConstantsPass(),
            *[free_batch] * bool(self._shapes.own_batch),
            RemoveUnusedNodesPass(),
            LowerIrVersionPass(),
            InferShapesPass(self._shapes.shapes),
        )
        self.layouts, self.batch_obstacle = free_batch.layouts, free_batch.obstacle
        self._model = self._optimised(self.literal)
        if IMAGE_CAST in self._steps:
            _apply(self._model, image_cast)
        for name in image_cast.images:
            summary = f"Cast {name} to float32 before it is rearranged, since TensorRT cannot move uint8."
            self.edits.append(Edit.checked("image_cast", summary, "Every uint8 value is exact in float32.", [name]))

    def _optimised(self, model: ir.Model) -> ir.Model:
        if not self._optimisations:
            return model
        passes = (make() for make in self._optimisations)
        return _apply(model.clone(), *passes, RemoveUnusedNodesPass(), LowerIrVersionPass())

    @cached_property
    def usages(self) -> dict[str, Usage]:
        return usages(self._model, self._facts)

    def constants(self) -> GraphConstants:
        """The graph's constants, and those that the upload compares with, which a wrong export may have lost."""
        own = graph_constants(self._model)
        return replace(own, compared=(*own.compared, *self._facts.compared), branches=self._branches)

    def state_limits(self) -> dict[str, GraphConstants]:
        """For each state input, the constants that it is held against."""
        return state_constants(self._model, self.shapes.state, self.shapes.shapes)

    def random_operators(self) -> list[str]:
        return random_nodes(self._model)

    def ignored_inputs(self) -> list[str]:
        return [str(value.name) for value in self._model.graph.inputs if not (value.uses() or value.is_graph_output())]

    def with_probes(self) -> Path:
        """A file of the model with its intermediate tensors as further outputs."""
        return onnx_files.save_draft(self._model)

    def with_rounding_noise(self) -> Path:
        """A file of the model with noise in place of other rounding."""
        return onnx_files.save_draft(RoundingNoisePass()(self._model.clone()).model)

    @cached_property
    def decided_outputs(self) -> set[str]:
        """The outputs that depend on a ranking, a threshold or a rounding of real numbers."""
        flow, graph = DataFlow(self._model), self._model.graph
        data = flow.downstream(graph.inputs)
        decisions = [node for node in graph.all_nodes() if is_a_decision(node) and not data.isdisjoint(node.inputs)]
        decided = flow.downstream(value for node in decisions for value in node.outputs)
        ends = {str(value.name): value for value in (*graph.inputs, *graph.outputs)}
        for _ in self.shapes.state:  # A decision in one call reaches later calls through the state.
            carried = [ends[piece.input] for piece in self.shapes.state if ends[piece.output] in decided]
            if decided.issuperset(carried):
                break
            decided |= flow.downstream(carried)
        return {str(value.name) for value in graph.outputs if value in decided}

    def save(self, batch: int | str, trials: Sequence[Trial]) -> OnnxFile:
        """The model for delivery, with this size or symbol as its batch and output shapes that trials bear out."""
        model, shapes, symbol = self._model.clone(), self._shapes.with_batch(batch), self._shapes.batch_symbol
        feeds = (self.shapes.first_state(trial.first.feed) | trial.first.feed for trial in trials[:1])
        state = {piece.output: after_a_call(shapes[piece.input], symbol) for piece in self.shapes.state}
        model.graph.outputs[:] = model.graph.outputs[: len(self._outputs)]
        _apply(model, RemoveUnusedNodesPass(), InferShapesPass(shapes))
        if self._optimisations and self._shapes.new_batch:  # What follows from the batch is constant again.
            model = _apply(self._optimised(model), InferShapesPass(shapes))
        _apply(
            model,
            *(CompleteRanksPass({name: array.shape for name, array in feed.items()}) for feed in feeds),
            DeclareOutputShapesPass(self._claimed, calls_of(trials), symbol, state),
        )
        model.producer_name, model.producer_version = "modelkiln", library_versions()["modelkiln"]
        for key in [key for key in model.metadata_props if key.startswith(METADATA_PREFIX)]:
            del model.metadata_props[key]
        return OnnxFile(model, onnx_files.save_for_delivery(model))

    def time_unoptimised(self, feed: Tensors, seconds: float) -> ModelFigures | None:
        """The figures before optimising, which are measured once. `feed` has to suit the export too."""
        if plain := self._unoptimised:
            self._unoptimised = None
            plain.graph.outputs[:] = plain.graph.outputs[: len(self._outputs)]
            path = onnx_files.save_draft(_apply(plain, LowerIrVersionPass(), ResetShapesPass(self._shapes.shapes)))
            try:
                latency = OnnxRunner(path, seconds).latency_ms(self.shapes.first_state(feed) | feed, self._outputs)
                self._before = _figures(plain, onnx_files.draft_size(plain, path), latency, self._probe_count)
            except RunError:
                _log.exception("The model could not be timed before it was optimised")
        return self._before

    def optimisation(self, saved: OnnxFile, runner: OnnxRunner, feed: Tensors, seconds: float) -> Optimisation | None:
        """The figures before and after optimising. `runner` has the saved model."""
        if not (before := self.time_unoptimised(feed, seconds)):
            return None
        feed = self.shapes.first_state(feed) | feed
        try:
            after = _figures(saved.model, onnx_files.size_of(saved.path), runner.latency_ms(feed, self._outputs))
        except RunError:
            _log.exception("The model could not be timed")
            return None
        return Optimisation(before=before, after=after, timed_shapes={name: list(x.shape) for name, x in feed.items()})


def _apply(model: ir.Model, *passes: ir.passes.PassBase) -> ir.Model:
    """Run passes in turn. One that crashes raises `ExportError`, so that it can be found and left out."""
    for each in passes:
        try:
            model = each(model).model
        except (MemoryError, OSError, ModelkilnError):
            raise
        except Exception as error:  # A pass raises whatever it trips over.
            cause = error.__cause__ if isinstance(error, ir.passes.PassError) and error.__cause__ else error
            if isinstance(cause, MemoryError):
                raise cause from None
            message = f"{type(each).__name__} failed: {gist(cause)}"
            raise ExportError("internal_error", message, REPORT_IT) from error
    return model


def _figures(model: ir.Model, size: int, latency_ms: float, probes: int = 0) -> ModelFigures:
    return ModelFigures(nodes=sum(1 for _ in model.graph.all_nodes()) - probes, bytes=size, latency_ms=latency_ms)
