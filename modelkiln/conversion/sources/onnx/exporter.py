"""The exporter for an ONNX upload, which has only to change its opset."""

import logging
from collections.abc import Collection, Sequence
from functools import cached_property

import onnx_ir as ir

from modelkiln.contract.edits import Edit
from modelkiln.contract.options import DEFAULT_OPSET
from modelkiln.contract.report import Findings
from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.core.tensors import Shapes
from modelkiln.conversion.passes import AddProbesPass, ChangeOpsetPass
from modelkiln.conversion.passes.opset import opset_of
from modelkiln.conversion.sources.interface import Export, Exporter

_log = logging.getLogger(__name__)


class OnnxExporter(Exporter):
    """An exporter that hands out copies of the edited model."""

    def __init__(self, model: ir.Model, findings: Findings) -> None:
        self._model, self._findings = model, findings

    def choose_opset(self, asked: int | None) -> int:
        own = opset_of(self._model)
        wanted = asked or max(own, DEFAULT_OPSET)
        try:
            self._model = ChangeOpsetPass(wanted)(self._model).model
        except ExportError as error:
            if asked:
                raise
            _log.exception("The opset cannot be changed")
            summary = f"Kept opset {own}: the model cannot be changed to {wanted}."
            self._findings.record(Edit.checked("opset", summary, error.failure.message))
            return own
        if own not in (0, wanted):
            evidence = "The option `opset` asks for it." if asked else f"The default is {DEFAULT_OPSET} or later."
            self._findings.record(Edit.checked("opset", f"Changed the opset from {own} to {wanted}.", evidence))
        return wanted

    def export(self, shapes: Shapes, opset: int, steps: Collection[str], exposed: Sequence[str] = ()) -> Export:
        for name in (name for name in exposed if not self.can_expose(name)):
            raise ExportError(
                "invalid_options", f"{name} no longer exists after the change of opset.", "Leave `opset` out."
            )
        return Export(AddProbesPass(exposed)(self._model.clone()).model)

    def can_expose(self, intermediate: str) -> bool:
        return intermediate in self._tensor_names

    @cached_property
    def _tensor_names(self) -> set[str | None]:
        return {value.name for node in self._model.graph for value in node.outputs}
