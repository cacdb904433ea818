"""ONNX as a source: the upload in ONNX Runtime is the original."""

import logging
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import external_data_helper, version_converter

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.filenames import relative_path
from modelkiln.contract.options import DEFAULT_OPSET
from modelkiln.conversion.names import match_name
from modelkiln.conversion.onnx_specs import input_specs, output_specs
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.recognise.refusals import refuse_pointers
from modelkiln.conversion.rewrite.operators import random_nodes
from modelkiln.conversion.runtime import OnnxRunner
from modelkiln.conversion.sources.interface import Context, Effort, RunError, Shapes, Source, Tensors, Traits

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")

_log = logging.getLogger(__name__)


def load(found: FoundModel, context: Context) -> Source:
    context.refuse_options("constants", "signature", "moving_averages")
    try:
        model = onnx.load_from_string(found.main.path.read_bytes())
    except DecodeError as error:
        raise found.main.damaged() from error
    _load_external_data(model, found, context.scratch / "external")
    graph = ir.from_proto(model)
    nodes = list(graph.graph.all_nodes())
    context.findings.operators = dict(Counter(node.op_type for node in nodes).most_common())
    _refuse_custom_operators([node for node in nodes if node.op_identifier() not in graph.functions])
    try:
        onnx.checker.check_model(model)
        runner = OnnxRunner(model, context.limits.trial_seconds)
    except (onnx.checker.ValidationError, RunError) as error:
        message = f"{found.main.name} is not a valid ONNX model: {gist(error)}"
        raise ModelkilnError("corrupt_model", message, "Export it again, or upload the model it came from.") from error
    return OnnxSource(model, runner, Traits(random_operators=random_nodes(graph)), context)


def _load_external_data(model: onnx.ModelProto, found: FoundModel, folder: Path) -> None:
    """Weights are read only from the upload's own files, whatever location the model states."""
    by_name = {file.name: file for file in found.others}
    for tensor in filter(external_data_helper.uses_external_data, external_data_helper._get_all_tensors(model)):
        location = next(entry for entry in tensor.external_data if entry.key == "location")
        path = relative_path(location.value.replace("..", "_"))
        file = by_name.get(str(found.main.folder / path)) or by_name.get(str(found.main.folder / path.name))
        if file is None:
            message = f"{found.main.name} keeps its weights in {location.value}, which is not in the upload."
            raise ModelkilnError("missing_files", message, "Upload that file beside the model.")
        refuse_pointers([file])
        if file not in found.also_read:
            found.also_read.append(file)
            folder.mkdir(exist_ok=True)
            shutil.copyfile(file.path, folder / str(found.also_read.index(file)))  # onnx refuses links.
        location.value = str(found.also_read.index(file))
    try:
        onnx.load_external_data_for_model(model, str(folder))
    except (ValueError, onnx.checker.ValidationError) as error:
        raise found.also_read[-1].damaged(gist(error)) from error


def _refuse_custom_operators(nodes: list[ir.Node]) -> None:
    custom = {f"{node.domain}::{node.op_type}": node.name for node in nodes if node.domain not in _STANDARD_DOMAINS}
    if custom:
        message = f"The model has operators outside standard ONNX: {listed(custom, limit=len(custom))}."
        hint = "Export it again with standard operators only, and without a runtime's own optimisations."
        raise ModelkilnError("unsupported_op", message, hint, operators={op: [at] for op, at in custom.items()})


class OnnxSource:
    efforts: Sequence[Effort] = (Effort.OPTIMISED, Effort.LITERAL)

    def __init__(self, model: onnx.ModelProto, runner: OnnxRunner, traits: Traits, context: Context) -> None:
        self._model, self._runner, self._findings = model, runner, context.findings
        self.traits = traits
        self.inputs = input_specs(model)
        outputs = {spec.name: spec for spec in output_specs(model)}
        asked = dict.fromkeys(match_name(name, outputs, "output") for name in context.options.outputs)
        self.outputs = [outputs[name] for name in asked or outputs]

    def choose_opset(self, asked: int | None) -> int:
        own = next((entry.version for entry in self._model.opset_import if entry.domain in ("", "ai.onnx")), 0)
        wanted = asked or max(own, DEFAULT_OPSET)
        if own in (0, wanted):
            return wanted
        try:
            self._model = version_converter.convert_version(self._model, wanted)
        except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
            _log.exception("The opset cannot be changed")
            if asked:
                message = f"The model has opset {own}, and cannot be changed to {asked}: {gist(error)}"
                raise ModelkilnError("invalid_options", message, "Leave `opset` out.") from error
            self._findings.decisions.append(f"Kept opset {own}: the model cannot be changed to {wanted}.")
            return own
        self._findings.decisions.append(f"Changed the opset from {own} to {wanted}.")
        return wanted

    def export(self, shapes: Shapes, opset: int, effort: Effort, exposed: Sequence[str] = ()) -> onnx.ModelProto:
        model = ir.from_proto(self._model)
        graph = model.graph
        graph.inputs[:] = [value for value in graph.inputs if value.name in shapes]  # Not the weights.
        for value in graph.inputs:
            value.shape = ir.Shape(shapes[str(value.name)])
        outputs = {value.name: value for value in graph.outputs}
        graph.outputs[:] = [outputs[spec.name] for spec in self.outputs]
        return ir.to_proto(model)

    def run(self, feed: Tensors) -> Tensors:
        return self._runner.run(feed, [spec.name for spec in self.outputs])

    def run_inner(self, feed: Tensors, names: Sequence[str], forced: Tensors) -> Tensors:
        return self._runner.run(feed, names)

    def inner_tensors(self) -> Mapping[str, str]:
        return {}

    def frozen_graph(self) -> bytes | None:
        return None
