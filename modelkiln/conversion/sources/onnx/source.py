"""Load an ONNX upload."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir

from modelkiln.contract.edits import Edit, EditKind
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.options import Options
from modelkiln.contract.report import Findings
from modelkiln.conversion.core.batch_axes import recurrent_batch_axes
from modelkiln.conversion.core.errors import ExportError, RunError, RunOutOfMemory
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.onnx_specs import input_specs, output_specs
from modelkiln.conversion.core.operators import LAYERS, is_standard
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
    RemoveUnusedNodesPass,
)
from modelkiln.conversion.passes.ir_version import IR_WITH_PLAIN_INITIALIZERS
from modelkiln.conversion.recognise.found import FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.onnx.exporter import OnnxExporter
from modelkiln.conversion.sources.onnx.original import OnnxOriginal
from modelkiln.conversion.sources.onnx.reading import STORED_WEIGHTS, invalid, read_model, refuse_malformed

_TAKES_WEIGHTS = {*LAYERS, "BatchNormalization", "DequantizeLinear", "Gather"}
_IN_TRAINING_MODE = "The operators' own settings say that they are in training mode."


def load(found: FoundModel, context: Context) -> Source:
    try:
        return _load(found, context)
    except (ModelkilnError, MemoryError, OSError, RecursionError):
        raise
    except Exception:  # onnx-ir trips over what a malformed file lacks. If the checker finds no fault, it is ours.
        refuse_malformed(found)
        raise


def _load(found: FoundModel, context: Context) -> Source:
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
    asked, graph = {entry.name for entry in options.inputs}, model.graph
    listed_weights = [value for value in graph.inputs if value.is_initializer()]
    # An exporter lists all of its layers' weights or none. Anything else, or a single number, may be an input.
    has_layers = any(use.node.op_type in _TAKES_WEIGHTS for value in listed_weights for use in value.uses())
    are_all = has_layers and len(listed_weights) >= graph.meta[STORED_WEIGHTS]
    has_defaults = model.ir_version >= IR_WITH_PLAIN_INITIALIZERS
    for value in (value for value in listed_weights if value.name in asked):
        graph.initializers.pop(str(value.name))
        value.const_value = None
    RemoveInitializersFromInputsPass()(model)
    removed = {str(value.name): value for value in listed_weights if value.name not in asked}
    defaults = [
        name for name, value in removed.items() if value.uses() and (not are_all or value.shape == ir.Shape([]))
    ]
    if has_defaults and defaults:
        summary = f"Fixed {listed(defaults)} at the default in the file. Naming one in `inputs` keeps it as an input."
        findings.record(Edit.assumed("input_removed", summary, "Each has an initializer.", defaults))
    if count := len(removed) - has_defaults * len(defaults):
        summary = f"Took {count} weights off the list of inputs."
        findings.record(Edit.inferred("input_removed", summary, "Each has an initializer."))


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
            raise ModelkilnError("invalid_options", message, "Give a value of that input's type and shape.") from error
        constants[str(value.name)] = content.copy()
    return constants


def _to_inference_mode(model: ir.Model, options: Options, findings: Findings) -> None:
    in_use, inference = _inputs_in_use(model), InferenceModePass(keep_outputs=bool(options.outputs))
    inference(model)

    def record(kind: EditKind, summary: str, places: list[str], *, is_certain: bool) -> None:
        if options.inference_mode:
            edit = Edit.asked(kind, summary, "inference_mode", places)
        elif is_certain:
            edit = Edit.inferred(kind, summary, _IN_TRAINING_MODE, places)
        else:
            summary += " Set `inference_mode` to true to confirm that, or to false to keep the model in training mode."
            edit = Edit.assumed(kind, summary, f"{_IN_TRAINING_MODE} Its author may have meant that.", places)
        findings.record(edit.on_both_sides())

    if nodes := inference.dropouts:
        record("dropout", f"Switched off dropout, which was in training mode: {listed(nodes)}.", nodes, is_certain=True)
    if names := inference.dropped_outputs:
        record(
            "training_output", f"Left out outputs that serve only training: {listed(names)}.", names, is_certain=False
        )
    if nodes := inference.batch_norms:
        # Some generators are meant to use each batch's own statistics.
        summary = f"Made batch normalisation use its running statistics: {listed(nodes)}."
        record("batch_norm", summary, nodes, is_certain=bool(inference.dropped_outputs))
    if (inference.dropouts or inference.dropped_outputs) and not options.outputs:
        RemoveUnusedNodesPass()(model)
        if names := [name for name in in_use if name not in _inputs_in_use(model)]:
            record(
                "input_removed", f"Left out inputs that serve only training: {listed(names)}.", names, is_certain=False
            )


def _inputs_in_use(model: ir.Model) -> list[str]:
    return [str(value.name) for value in model.graph.inputs if value.uses()]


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
