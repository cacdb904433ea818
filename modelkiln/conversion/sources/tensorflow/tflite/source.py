"""A `.tflite` file as a `Source`."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tf2onnx import tfonnx

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.options import DEFAULT_OPSET
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.relaxed_shapes import RelaxedShapes
from modelkiln.conversion.passes.opset import at_opset
from modelkiln.conversion.passes.unsigned_weights import make_weights_unsigned
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.exported import WholeModelOnly, name_ends, refuse_leftovers
from modelkiln.conversion.sources.interface import (
    Context,
    Effort,
    Export,
    ExportError,
    RunError,
    Shapes,
    Source,
    Tensors,
    Traits,
)
from modelkiln.conversion.sources.onnx.properties import EIGHT_BIT_RESOLUTION, traits_of
from modelkiln.conversion.sources.tensorflow.exporter import repairs
from modelkiln.conversion.sources.tensorflow.exporter.export import as_export
from modelkiln.conversion.sources.tensorflow.exporter.support import NEWEST_OPSET
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer
from modelkiln.conversion.sources.tensorflow.tflite.selection import USE_ITS_SOURCE, keep_one_signature, refuse_unknown

_PER_CHANNEL_OPSET = 13
_RANDOM = {"MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"}


def load(found: FoundModel, context: Context) -> Source:
    context.refuse_options("constants", "moving_averages")
    model = flatbuffer.read(found.main)
    context.findings.operators = dict(Counter(kind for kind, _, _ in flatbuffer.operators_of(model)).most_common())
    signature = keep_one_signature(model, context)
    refuse_unknown(model)
    path = flatbuffer.write(model, context.scratch / "original.tflite")
    try:
        Interpreter(str(found.main.path))  # It verifies the whole file, which reading does not.
        # The built-in kernels round as the format's specification says. XNNPACK would take their place.
        interpreter = Interpreter(
            str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        )
    except ValueError as error:
        raise found.main.damaged(gist(error)) from error
    return TfliteSource(model, signature, interpreter, context)


class TfliteSource(WholeModelOnly):
    def __init__(self, model: Any, signature: Any, interpreter: Any, context: Context) -> None:
        self._model, self._interpreter, self._scratch = model, interpreter, context.scratch
        self._inputs = _named(interpreter.get_input_details(), signature and signature.inputs, "input")
        outputs = _named(interpreter.get_output_details(), signature and signature.outputs, "output")
        outputs = {name + "_output" * (name in self._inputs): detail for name, detail in outputs.items()}
        asked = dict.fromkeys(match_name(name, outputs, "output") for name in context.options.outputs)
        self._outputs = {name: outputs[name] for name in asked or outputs}
        relaxed = RelaxedShapes([_spec(*entry) for entry in self._inputs.items()], context.options)
        self.inputs, self.outputs = relaxed.inputs, [_spec(*entry) for entry in self._outputs.items()]
        self._is_quantised = any(_is_eight_bit(tensor) for subgraph in model.subgraphs for tensor in subgraph.tensors)
        random = sorted(_RANDOM & context.findings.operators.keys())
        self.traits = Traits(random_operators=random, saved_shapes=relaxed.saved_shapes)
        flatbuffer.prepare_for_export(model)
        if self._is_quantised:
            self._learn_the_steps()

    def _learn_the_steps(self) -> None:
        self.traits.resolution = EIGHT_BIT_RESOLUTION
        self.traits.quantised_inputs = {name for name, detail in self._inputs.items() if detail["quantization"][0]}
        with contextlib.suppress(ExportError):
            saved = {name: detail["shape"].tolist() for name, detail in self._inputs.items()}
            self.traits.output_steps = traits_of(self.export(saved, DEFAULT_OPSET, Effort.LITERAL).model).output_steps

    def choose_opset(self, asked: int | None) -> int:
        if asked and asked < _PER_CHANNEL_OPSET and self._is_quantised:
            message = f"Opset {asked} is too old for a quantised model."
            hint = f"Ask for opset {_PER_CHANNEL_OPSET} or later, or leave `opset` out."
            raise ModelkilnError("invalid_options", message, hint, suggested_options=[{"opset": _PER_CHANNEL_OPSET}])
        return asked or DEFAULT_OPSET

    def export(self, shapes: Shapes, opset: int, effort: Effort, exposed: Sequence[str] = ()) -> Export:
        path = self._written_for_export()
        tensors = self._model.subgraphs[0].tensors
        inputs, outputs = (
            [flatbuffer.name_of(tensors[detail["index"]]) for detail in side.values()]
            for side in (self._inputs, self._outputs)
        )
        try:
            with repairs.applied(effort, {}):
                converted = tfonnx.process_tf_graph(
                    None,
                    opset=min(opset, NEWEST_OPSET),
                    input_names=inputs,
                    output_names=outputs,
                    tflite_path=str(path),
                )
                export = as_export(converted, effort)
        except Exception as error:  # tf2onnx raises whatever it trips over.
            raise ExportError(
                "unsupported_op", f"The exporter cannot convert this model: {gist(error)}", USE_ITS_SOURCE
            ) from error
        return export.finished_with(lambda model: self._finish(model, opset))

    def _finish(self, model: ir.Model, opset: int) -> ir.Model:
        refuse_leftovers(model, USE_ITS_SOURCE)
        name_ends(model, list(self._inputs), list(self._outputs))
        make_weights_unsigned(model)
        return at_opset(model, opset)

    def _written_for_export(self) -> Path:
        """Stale sizes in the file would be baked into pads and reshapes, so relaxed inputs leave all sizes open."""
        path = self._scratch / "prepared.tflite"
        if self.traits.saved_shapes:
            for tensor in self._model.subgraphs[0].tensors:
                if (
                    self._model.buffers[tensor.buffer].data is None
                    and tensor.shape is not None
                    and len(tensor.shape) > 1
                ):
                    tensor.shapeSignature = [*[-1] * (len(tensor.shape) - 1), tensor.shape[-1]]
        return path if path.exists() else flatbuffer.write(self._model, path)

    def run(self, feed: Tensors) -> Tensors:
        interpreter = self._interpreter
        try:
            for name, detail in self._inputs.items():
                interpreter.resize_tensor_input(detail["index"], feed[name].shape)
            interpreter.allocate_tensors()
            for name, detail in self._inputs.items():
                interpreter.set_tensor(detail["index"], feed[name])
            interpreter.invoke()
            return {name: np.asarray(interpreter.get_tensor(detail["index"])) for name, detail in self._outputs.items()}
        except (RuntimeError, ValueError) as error:
            raise RunError(gist(error)) from error


def _is_eight_bit(tensor: Any) -> bool:
    return tensor.type in flatbuffer.EIGHT_BIT and bool(tensor.quantization) and tensor.quantization.scale is not None


def _named(details: list[dict[str, Any]], signature: Any, side: str) -> dict[str, dict[str, Any]]:
    """By the signature's names if there is one, else by the tensors' own."""
    by_index = {detail["index"]: detail for detail in details}
    if signature:
        return {entry.name.decode(errors="replace"): by_index[entry.tensorIndex] for entry in signature}
    return {detail["name"] or f"{side}_{number}": detail for number, detail in enumerate(details)}


def _spec(name: str, detail: dict[str, Any]) -> TensorSpec:
    dtype = np.dtype(detail["dtype"])
    if dtype.kind in "SO":
        raise ModelkilnError("unsupported_op", f"{name} holds strings, which a TFLite export cannot.", USE_ITS_SOURCE)
    return TensorSpec(
        name=name, dtype=dtype.name, shape=[size if size > 0 else None for size in detail["shape_signature"].tolist()]
    )
