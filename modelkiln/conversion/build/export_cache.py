"""Spare an exporter the work that it has done already, while the steps that spoil a model are sought."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.core.tensors import Shapes
from modelkiln.conversion.sources.interface import Export, Exporter


class CachingExporter(Exporter):
    """An exporter that keeps its results for the latest shapes. Most attempts differ only in the passes after it."""

    def __init__(self, exporter: Exporter) -> None:
        self._exporter, self.optimisations, self.fusions = exporter, exporter.optimisations, exporter.fusions
        self._request: tuple[object, ...] = ()
        self._made: dict[frozenset[str], Export | ExportError] = {}

    def choose_opset(self, asked: int | None) -> int:
        return self._exporter.choose_opset(asked)

    def export(self, shapes: Shapes, opset: int, steps: Collection[str], exposed: Sequence[str] = ()) -> Export:
        if (request := (dict(shapes), opset, list(exposed))) != self._request:
            self._request, self._made = request, {}
        own = frozenset(step for step in (*self.optimisations, *self.fusions) if step in steps)
        if own not in self._made:
            try:
                self._made[own] = self._exporter.export(shapes, opset, steps, exposed)
            except ExportError as error:
                self._made[own] = error
        if isinstance(made := self._made[own], ExportError):
            raise made
        return replace(made, model=made.model.clone(), unoptimised=made.unoptimised and made.unoptimised.clone())
