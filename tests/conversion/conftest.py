import onnx_ir as ir
import pytest

from modelkiln.conversion.sources.interface import Export
from modelkiln.conversion.sources.onnx.exporter import OnnxExporter
from tests.onnx_models import parse


@pytest.fixture
def exported_as(monkeypatch):
    """Has the exporter of ONNX uploads give another graph than the upload's."""

    def install(graph):
        def export(_self, _shapes, _opset, _steps, _exposed=()):
            return Export(ir.from_proto(parse(graph)))

        monkeypatch.setattr(OnnxExporter, "export", export)

    return install
