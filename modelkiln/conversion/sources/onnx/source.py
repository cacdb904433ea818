"""Load an ONNX upload."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.options import Options
from modelkiln.contract.report import Findings
from modelkiln.conversion.core.batch_axes import recurrent_batch_axes
from modelkiln.conversion.core.errors import ExportError, RunError, RunOutOfMemory
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.onnx_specs import input_specs, output_specs
from modelkiln.conversion.core.operators import is_standard
from modelkiln.conversion.core.relaxed_shapes import RelaxedShapes
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.passes import (
    CutPass,
    FixInputsPass,
    InferenceModePass,
    InferShapesPass,
    LowerIrVersionPass,
    RemoveInitializersFromInputsPass,
)
from modelkiln.conversion.recognise.found import FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.onnx.exporter import OnnxExporter
from modelkiln.conversion.sources.onnx.original import OnnxOriginal
from modelkiln.conversion.sources.onnx.reading import invalid, read_model

_IN_TRAINING_MODE = "The operators' own settings say that they are in training mode."


def load(found: FoundModel, context: Context) -> Source:
    upload, options, findings = read_model(found, context.scratch), context.options, context.findings
    findings.operators = dict(Counter(node.op_type for node in upload.graph.all_nodes()).most_common())
    model = upload.clone()
    constants = _edit(model, options, findings)
    batch_axes = recurrent_batch_axes(model)
    relaxed = RelaxedShapes(input_specs(model), options, batch_axes)
    signature = Signature(relaxed.inputs, output_specs(model), batch_axes, relaxed.saved_shapes)
    for value, spec in zip(model.graph.inputs, signature.inputs, strict=True):
        value.shape = None if spec.shape is None else ir.Shape(spec.shape)
    try:
        original = OnnxOriginal(found, upload, signature, constants, context)
    except RunOutOfMemory:
        raise
    except (onnx.checker.ValidationError, RunError, ExportError) as error:
        raise invalid(found, error) from error
    return Source(original, OnnxExporter(model, findings))


def _edit(model: ir.Model, options: Options, findings: Findings) -> Tensors:
    """Make the exporter's copy what the options ask for. Returns the caller's constants, by input."""
    _drop_weights_from_inputs(model, options, findings)
    in_use = {value for value in model.graph.inputs if value.uses()}
    constants = _asked_constants(model, options)
    FixInputsPass({name: ir.tensor(content, name=name) for name, content in constants.items()})(model)
    for name, given in zip(constants, options.constants.values(), strict=False):
        findings.record(
            Edit.asked("constant", f"Fixed {name} at {given!r:.80}, as `constants` asks.", "constants", [name])
        )
    if options.inference_mode is not False:
        _to_inference_mode(model, options, findings)
    if wrong := _infer_afresh(model):
        summary = f"Corrected the declared shape of {listed(wrong)}."
        findings.record(Edit.checked("declared_shape", summary, "Shape inference contradicts it.", wrong))
    CutPass(options, in_use)(model)
    return constants


def _drop_weights_from_inputs(model: ir.Model, options: Options, findings: Findings) -> None:
    """Take the weights off the list of inputs, where a runtime cannot fold them, unless `inputs` names them."""
    asked, before = {entry.name for entry in options.inputs}, len(model.graph.inputs)
    for value in (value for value in model.graph.inputs if value.is_initializer() and value.name in asked):
        model.graph.initializers.pop(str(value.name))
        value.const_value = None
    RemoveInitializersFromInputsPass()(model)
    if count := before - len(model.graph.inputs):
        findings.record(
            Edit.inferred("input_removed", f"Took {count} weights off the list of inputs.", "Each has an initializer.")
        )


def _asked_constants(model: ir.Model, options: Options) -> Tensors:
    """The values in `constants` by input, each with that input's type and rank."""
    inputs, constants = {str(value.name): value for value in model.graph.inputs}, {}
    for typed, given in options.constants.items():
        value = inputs[match_name(typed, inputs, "input")]
        try:
            content = np.asarray(given, (value.dtype or ir.DataType.FLOAT).numpy())
            if value.shape is not None and content.ndim < len(value.shape):
                content = np.broadcast_to(content, [size if isinstance(size, int) else 1 for size in value.shape])
        except (ValueError, TypeError, OverflowError) as error:
            message = f"{value.name} cannot be fixed at {given!r:.80}: {gist(error)}"
            raise ModelkilnError("invalid_options", message, "Give a value of its type and shape.") from error
        constants[str(value.name)] = content.copy()
    return constants


def _to_inference_mode(model: ir.Model, options: Options, findings: Findings) -> None:
    inference = InferenceModePass(keep_outputs=bool(options.outputs))
    inference(model)
    if nodes := inference.dropouts:
        summary = f"Switched off dropout, which was in training mode: {listed(nodes)}."
        findings.record(Edit.inferred("dropout", summary, _IN_TRAINING_MODE, nodes).on_both_sides())
    if names := inference.dropped_outputs:
        summary = f"Left out outputs that only training needs: {listed(names)}."
        evidence = "They come from a loss, an optimiser or a batch's statistics."
        findings.record(Edit.inferred("training_output", summary, evidence, names).on_both_sides())
    if nodes := inference.batch_norms:
        summary = f"Made batch normalisation use its running statistics: {listed(nodes)}."
        if options.inference_mode:
            edit = Edit.asked("batch_norm", summary, "inference_mode", nodes)
        elif inference.dropped_outputs:
            edit = Edit.inferred("batch_norm", summary, _IN_TRAINING_MODE, nodes)
        else:  # Some generators are meant to use each batch's own statistics.
            summary += " It was in training mode. `inference_mode` false keeps that, and true confirms the change."
            edit = Edit.assumed("batch_norm", summary, "Nothing else shows that the graph is for training.", nodes)
        findings.record(edit.on_both_sides())


def _infer_afresh(model: ir.Model) -> list[str]:
    """Replace the declared shapes that inference contradicts, keep the others, and name the outputs that changed."""
    declared = {value: value.shape for value in model.graph.outputs}
    behind_plugins = {value: value.shape for node in model.graph if not is_standard(node) for value in node.outputs}
    LowerIrVersionPass()(model)
    InferShapesPass()(model)
    wrong = [value for value, shape in declared.items() if _contradicts(value.shape, shape)]
    for value, shape in (declared | behind_plugins).items():
        value.shape = value.shape if value in wrong or shape is None else shape
    return [str(value.name) for value in wrong]


def _contradicts(inferred: ir.Shape | None, declared: ir.Shape | None) -> bool:
    if inferred is None or declared is None:
        return False
    pairs = zip(inferred, declared, strict=False)
    return len(inferred) != len(declared) or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
