"""Read, repair and cut an ONNX model, and run it as the original."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from modelkiln.contract.errors import listed
from modelkiln.contract.options import DEFAULT_OPSET
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.onnx_specs import input_specs, output_specs
from modelkiln.conversion.core.operators import is_standard
from modelkiln.conversion.core.relaxed_shapes import RelaxedShapes
from modelkiln.conversion.passes import tidy
from modelkiln.conversion.passes.inference_mode import to_inference
from modelkiln.conversion.passes.opset import at_opset, opset_of
from modelkiln.conversion.passes.shape_inference import infer_shapes
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import (
    Context,
    Effort,
    Export,
    ExportError,
    RunError,
    RunOutOfMemory,
    Shapes,
    Source,
    Tensors,
    probe_name,
)
from modelkiln.conversion.sources.onnx import cutting
from modelkiln.conversion.sources.onnx.custom_operators import why_it_cannot_run
from modelkiln.conversion.sources.onnx.properties import exposable_tensors, traits_of
from modelkiln.conversion.sources.onnx.reading import invalid, read_model

_OLDEST_RUNNABLE_OPSET = 7

_log = logging.getLogger(__name__)


def load(found: FoundModel, context: Context) -> Source:
    context.refuse_options("signature", "moving_averages")
    model, options, findings = read_model(found, context.scratch), context.options, context.findings
    findings.operators = dict(Counter(node.op_type for node in model.graph.all_nodes()).most_common())
    findings.decisions += cutting.drop_weights_from_inputs(model, options)
    in_use = {value for value in model.graph.inputs if value.uses()}
    changes = cutting.fix_constants(model, options) + to_inference(model, keep_outputs=bool(options.outputs))
    findings.decisions += changes + _infer_afresh(model)
    cutting.cut(model, options, in_use)
    try:
        if 0 < opset_of(model) < _OLDEST_RUNNABLE_OPSET:
            changes.append(f"It runs at opset {_OLDEST_RUNNABLE_OPSET}: ONNX Runtime does not have {opset_of(model)}.")
            model = at_opset(model, _OLDEST_RUNNABLE_OPSET)
        return OnnxSource(model, changes, context)
    except RunOutOfMemory:
        raise
    except (onnx.checker.ValidationError, RunError, ExportError) as error:
        raise invalid(found, error) from error


def _infer_afresh(model: ir.Model) -> list[str]:
    """Declared shapes are often stale. Those that inference contradicts are replaced, and the others kept."""
    declared = {value: value.shape for value in model.graph.outputs}
    behind_plugins = {value: value.shape for node in model.graph if not is_standard(node) for value in node.outputs}
    tidy.lower_ir_version(model)
    infer_shapes(model, {})
    wrong = [value for value, shape in declared.items() if _contradicts(value.shape, shape)]
    for value, shape in (declared | behind_plugins).items():
        value.shape = value.shape if value in wrong or shape is None else shape
    return [f"Corrected the declared shape of {listed(str(value.name) for value in wrong)}."] if wrong else []


def _contradicts(inferred: ir.Shape | None, declared: ir.Shape | None) -> bool:
    if inferred is None or declared is None:
        return False
    pairs = zip(inferred, declared, strict=False)
    return len(inferred) != len(declared) or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)


class OnnxSource:
    efforts: Sequence[Effort] = (Effort.OPTIMISED, Effort.LITERAL)

    def __init__(self, model: ir.Model, changes: list[str], context: Context) -> None:
        self._original = self._model = model
        self._findings, self._seconds = context.findings, context.limits.trial_seconds
        self._runners: dict[tuple[tuple[str, ...], tuple[str, ...]], OnnxRunner] = {}
        cannot_run = why_it_cannot_run(model, context.options)
        axes = cutting.batch_axes(model)
        relaxed = RelaxedShapes(input_specs(model), context.options, axes)
        self.inputs, self.outputs = relaxed.inputs, output_specs(model)
        for value, spec in zip(model.graph.inputs, self.inputs, strict=True):
            value.shape = None if spec.shape is None else ir.Shape(spec.shape)
        self.traits = traits_of(model)
        self.traits.reference_changes, self.traits.cannot_run = changes, cannot_run
        self.traits.batch_axes, self.traits.saved_shapes = axes, relaxed.saved_shapes
        if not cannot_run:
            self._runner([spec.name for spec in self.outputs], [])

    def choose_opset(self, asked: int | None) -> int:
        own = opset_of(self._original)
        wanted = asked or max(own, DEFAULT_OPSET)
        try:
            self._model = at_opset(self._original, wanted)
        except ExportError:
            if asked:
                raise
            _log.exception("The opset cannot be changed")
            self._findings.decisions.append(f"Kept opset {own}: the model cannot be changed to {wanted}.")
            return own
        if own not in (0, wanted):
            self._findings.decisions.append(f"Changed the opset from {own} to {wanted}.")
        return wanted

    def export(self, shapes: Shapes, opset: int, effort: Effort, exposed: Sequence[str] = ()) -> Export:
        model = self._model.clone()
        tensors = {value.name: value for node in model.graph for value in node.outputs}
        for name in exposed:
            if name not in tensors:
                raise ExportError("invalid_options", f"{name} is lost in the change of opset.", "Leave `opset` out.")
            probe = ir.node("Identity", [tensors[name]])
            probe.outputs[0].name, probe.outputs[0].type = probe_name(name), tensors[name].type
            model.graph.append(probe)
            model.graph.outputs.append(probe.outputs[0])
        return Export(model)

    def run(self, feed: Tensors) -> Tensors:
        return self.run_inner(feed, [spec.name for spec in self.outputs], {})

    def run_inner(self, feed: Tensors, names: Sequence[str], forced: Tensors) -> Tensors:
        return self._runner(names, list(forced)).run(feed | forced, names)

    def _runner(self, names: Sequence[str], forced: Sequence[str]) -> OnnxRunner:
        """The original runs node for node, since ONNX Runtime's optimiser is also what makes the result."""
        key = (tuple(names), tuple(forced))
        if key not in self._runners:
            model = self._original.clone()
            tensors = ir.convenience.create_value_mapping(model.graph)
            for value in (value for node in model.graph for value in node.outputs):
                value.shape = None
            for name in forced:
                stand_in = ir.val(name, type=tensors[name].type)
                tensors[name].name = f"{name}_replaced"
                tensors[name].replace_all_uses_with(stand_in)
                model.graph.inputs.append(stand_in)
            model.graph.outputs[:] = [tensors[name] for name in names]
            tidy.prune(model)
            self._runners[key] = OnnxRunner(onnx_files.save_draft(model), self._seconds, literal=True)
        return self._runners[key]

    def inner_tensors(self) -> Mapping[str, str]:
        kept = {value.name for node in self._model.graph for value in node.outputs}
        producers = ((str(value.name), value.producer()) for value in exposable_tensors(self._original))
        return {name: node.op_type for name, node in producers if node and name in kept}

    def frozen_graph(self) -> bytes | None:
        return None
