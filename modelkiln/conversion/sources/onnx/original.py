"""The original for an ONNX upload: the model as it was read, run node for node in ONNX Runtime."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelkiln.contract.edits import Edit
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.operators import is_random, random_nodes
from modelkiln.conversion.core.original import Original, Untouched
from modelkiln.conversion.core.runner import Intermediate
from modelkiln.conversion.core.scratch import release_unused
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.passes import (
    ChangeOpsetPass,
    InferShapesPass,
    LowerIrVersionPass,
    RemoveUnusedNodesPass,
    ResetShapesPass,
)
from modelkiln.conversion.passes.opset import opset_of
from modelkiln.conversion.recognise.found import FoundModel
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.onnx.custom_operators import why_it_cannot_run
from modelkiln.conversion.sources.onnx.properties import exposable_tensors, rounding_of, upstream_tensors
from modelkiln.conversion.sources.onnx.reading import as_uploaded

_OLDEST_RUNNABLE_OPSET = 7


class OnnxOriginal(Original):
    """The upload between the signature's tensors, in inference mode. The caller's constants are fed to it."""

    def __init__(
        self, found: FoundModel, upload: ir.Model, signature: Signature, constants: Tensors, context: Context
    ) -> None:
        self.signature, self._seconds = signature, context.limits.trial_seconds
        self._found, self._scratch = found, context.scratch
        self._runners: dict[tuple[tuple[str, ...], tuple[str, ...]], OnnxRunner] = {}
        declared = {value.name for value in upload.graph.outputs}
        self._inner_outputs = [name for name in signature.output_names if name not in declared]
        LowerIrVersionPass()(upload)
        if 0 < (opset := opset_of(upload)) < _OLDEST_RUNNABLE_OPSET:
            upload = ChangeOpsetPass(_OLDEST_RUNNABLE_OPSET)(upload).model
            summary = f"The original runs at opset {_OLDEST_RUNNABLE_OPSET}."
            edit = Edit.inferred("opset", summary, f"ONNX Runtime does not support opset {opset}.")
            context.findings.record(edit.on_both_sides())
        InferShapesPass()(upload)  # For the types of the tensors that it is cut at.
        model = _between(upload, [*signature.input_names, *constants], signature.output_names)
        is_switched = context.options.inference_mode is not False and _switch_to_inference(model)
        is_cut = not {value.name for value in upload.graph.inputs}.issuperset(signature.input_names)
        self._runs_as_uploaded = not (is_switched or is_cut or signature.saved_shapes)
        for value, spec in zip(model.graph.inputs, signature.inputs, strict=False):
            value.type = value.type or ir.TensorType(ir.DataType.from_numpy(np.dtype(spec.dtype)))
            value.shape = None if spec.shape is None else ir.Shape(spec.shape)
        for value in model.graph.inputs[len(signature.inputs) :]:
            value.shape = ir.Shape(constants[str(value.name)].shape)
        self.why_it_cannot_run = why_it_cannot_run(model, context.options)
        self._model, self._constants = model, constants
        self.rounding, self.random_operators = rounding_of(model), random_nodes(model)
        self._exposable = exposable_tensors(model, signature.input_names)
        self._upstream = {str(value.name): upstream_tensors(value, self._exposable) for value in model.graph.outputs}
        if not self.why_it_cannot_run:
            self._runner([*signature.input_names, *constants], signature.output_names)

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        feed = feed | self._constants
        return self._runner(list(feed), names).run(feed, names)

    def untouched(self) -> Untouched | None:
        if not self._runs_as_uploaded:
            return None
        path = as_uploaded(self._found, self._scratch, self._inner_outputs)
        self._runners.clear()  # They are seldom needed again, and each has the weights.
        release_unused(onnx_files.weight_bytes(self._model))
        return Untouched(_WithConstants(OnnxRunner(path, self._seconds, literal=True), self._constants))

    def _runner(self, inputs: Sequence[str], outputs: Sequence[str]) -> OnnxRunner:
        """A session without ONNX Runtime's optimiser, since that is also what makes the result."""
        key = (tuple(sorted(inputs)), tuple(outputs))
        if key not in self._runners:
            model = _between(self._model, inputs, outputs)
            ResetShapesPass()(model)
            self._runners[key] = OnnxRunner(onnx_files.save_draft(model), self._seconds, literal=True)
        return self._runners[key]

    def intermediates(self) -> Mapping[str, str]:
        return {str(value.name): node.op_type for value in self._exposable if (node := value.producer())}

    def upstream_of(self, output: str) -> Sequence[Intermediate]:
        return self._upstream[output]


@dataclass(frozen=True)
class _WithConstants:
    runner: OnnxRunner
    constants: Tensors

    def reset(self) -> None:
        self.runner.reset()

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        return self.runner.run(feed | self.constants, names)


def _between(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> ir.Model:
    """A copy that begins and ends at these tensors. A new input takes any shape.

    `ir.convenience.extract` refuses a graph that still needs another input, as dropout does until it is switched off.
    """
    model = model.clone()
    graph, tensors = model.graph, ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    shapes = {value.name: value.shape for value in graph.inputs}
    graph.outputs.clear()
    graph.inputs.clear()
    for name in inputs:
        old, new = tensors[name], ir.val(name, type=tensors[name].type, shape=shapes.get(name))
        graph.initializers.pop(name, None)
        old.name = f"{name}_replaced"
        old.replace_all_uses_with(new)
        graph.inputs.append(new)
        tensors[name] = new
    graph.outputs.extend(tensors[name] for name in outputs)
    RemoveUnusedNodesPass()(model)
    return model


def _switch_to_inference(model: ir.Model) -> bool:
    """Clear each operator's training flag, where nothing needs what it makes in training. Says if any was set."""
    was_training = False
    for node in model.graph.all_nodes():
        if node.op_type == "Dropout":
            was_training |= is_random(node)
            node.resize_inputs(1)  # Without its flag it is in inference mode, and ignores its ratio.
        is_needed = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
        if node.op_type == "BatchNormalization" and not is_needed:
            was_training |= bool(node.attributes.get_int("training_mode", 0)) or len(node.outputs) > 1
            node.attributes.pop("training_mode", None)
            node.resize_outputs(1)
    RemoveUnusedNodesPass()(model)
    return was_training
