"""The original for a TFLite upload: the file itself, in LiteRT."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.options import Options
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.original import Original
from modelkiln.conversion.core.relaxed_shapes import RelaxedShapes
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.sources.tensorflow.tflite.selection import USE_ITS_SOURCE

_Details = dict[str, dict[str, Any]]


class TfliteOriginal(Original):
    """One of the file's signatures, or its first subgraph if it has none."""

    def __init__(self, file: File, signature_def: Any, options: Options) -> None:
        try:
            # The built-in kernels round as the format's specification says. XNNPACK would take their place.
            kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            self._interpreter = Interpreter(str(file.path), experimental_op_resolver_type=kernels)
            self._by_signature = signature_def and self._interpreter.get_signature_runner(
                signature_def.signatureKey.decode()
            )
        except ValueError as error:
            raise file.damaged(gist(error)) from error
        if signature_def:
            inputs = _in_saved_order(self._by_signature.get_input_details(), signature_def.inputs)
            outputs = _in_saved_order(self._by_signature.get_output_details(), signature_def.outputs)
        else:
            inputs = _by_name(self._interpreter.get_input_details(), "input")
            outputs = _by_name(self._interpreter.get_output_details(), "output")
        # ONNX has one namespace for inputs and outputs.
        self._own_names = {name + "_output" * (name in inputs): name for name in outputs}
        asked = dict.fromkeys(match_name(name, self._own_names, "output") for name in options.outputs)
        outputs = {name: outputs[self._own_names[name]] for name in asked or self._own_names}
        self.input_tensors = {name: int(detail["index"]) for name, detail in inputs.items()}
        self.output_tensors = {name: int(detail["index"]) for name, detail in outputs.items()}
        relaxed = RelaxedShapes([_spec(*entry) for entry in inputs.items()], options)
        output_specs = [_spec(*entry) for entry in outputs.items()]
        self.signature = Signature(relaxed.inputs, output_specs, saved_shapes=relaxed.saved_shapes)

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        try:
            if not self._by_signature:
                return self._run_first_subgraph(feed, names)
            results = self._by_signature(**feed)
        except (RuntimeError, ValueError) as error:
            raise RunError(gist(error)) from error
        return {name: np.asarray(results[self._own_names[name]]) for name in names}

    def _run_first_subgraph(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        interpreter = self._interpreter
        for name, number in self.input_tensors.items():
            interpreter.resize_tensor_input(number, feed[name].shape)
        interpreter.allocate_tensors()
        for name, number in self.input_tensors.items():
            interpreter.set_tensor(number, feed[name])
        interpreter.invoke()
        return {name: np.asarray(interpreter.get_tensor(self.output_tensors[name])) for name in names}


def _in_saved_order(details: _Details, entries: Any) -> _Details:
    return {entry.name.decode(): details[entry.name.decode()] for entry in entries}


def _by_name(details: list[dict[str, Any]], side: str) -> _Details:
    return {detail["name"] or f"{side}_{number}": detail for number, detail in enumerate(details)}


def _spec(name: str, detail: dict[str, Any]) -> TensorSpec:
    dtype = np.dtype(detail["dtype"])
    if dtype.kind in "SO":
        raise ModelkilnError("unsupported_op", f"{name} holds strings, which a TFLite export cannot.", USE_ITS_SOURCE)
    return TensorSpec(
        name=name, dtype=dtype.name, shape=[size if size > 0 else None for size in detail["shape_signature"].tolist()]
    )
