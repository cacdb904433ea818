"""Export a TFLite model with tf2onnx."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import onnx_ir as ir
from tf2onnx import tfonnx
from tf2onnx.optimizer import TransposeOptimizer

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.options import DEFAULT_OPSET
from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.core.tensors import Shapes, probe_name
from modelkiln.conversion.passes import ChangeOpsetPass, RenameIoPass, UnsignedWeightsPass
from modelkiln.conversion.passes.float_weights import DequantiseByCastPass
from modelkiln.conversion.sources.interface import Export, Exporter
from modelkiln.conversion.sources.leftovers import refuse_leftovers
from modelkiln.conversion.sources.tensorflow.exporter import repairs
from modelkiln.conversion.sources.tensorflow.exporter.export import FUSION, OPTIMISER, as_export
from modelkiln.conversion.sources.tensorflow.exporter.support import NEWEST_OPSET
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer
from modelkiln.conversion.sources.tensorflow.tflite.hybrid import hybrid_layers
from modelkiln.conversion.sources.tensorflow.tflite.preparation import prepare_for_export
from modelkiln.conversion.sources.tensorflow.tflite.recurrent import recurrent_layers
from modelkiln.conversion.sources.tensorflow.tflite.rounding import (
    is_quantised,
    rounds_activations,
    rounds_to_sixteen_bits,
)
from modelkiln.conversion.sources.tensorflow.tflite.selection import USE_ITS_SOURCE

_PER_CHANNEL_OPSET = 13


class TfliteExporter(Exporter):
    """An exporter that takes over `model`, in whose first subgraph `inputs` and `outputs` number the tensors.

    Both have the state too. `probes` has the intermediate tensors that can be exposed.
    """

    optimisations = (OPTIMISER, FUSION)

    def __init__(
        self,
        model: Any,
        inputs: Mapping[str, int],
        outputs: Mapping[str, int],
        probes: Mapping[str, int],
        scratch: Path,
    ) -> None:
        self._model, self._inputs, self._scratch = model, inputs, scratch
        self._is_quantised = is_quantised(model)
        self._has_float_layers = (
            bool(hybrid_layers(model)) or not rounds_activations(model) or rounds_to_sixteen_bits(model)
        )
        self._is_recurrent = bool(recurrent_layers(model))
        saved_outputs = model.subgraphs[0].outputs = [*model.subgraphs[0].outputs, *probes.values()]
        prepare_for_export(model)
        renumbered = dict(zip(saved_outputs, model.subgraphs[0].outputs, strict=True))
        self._outputs = {name: renumbered.get(number, number) for name, number in outputs.items()}
        self._probes = {name: renumbered[number] for name, number in probes.items()}

    def open_all_sizes(self, state: Collection[int]) -> None:
        """Leave every size but the channels and the state's open. Stale ones would be baked into pads and reshapes."""
        for tensor in (tensor for number, tensor in enumerate(self._model.subgraphs[0].tensors) if number not in state):
            if self._model.buffers[tensor.buffer].data is None and tensor.shape is not None and len(tensor.shape) > 1:
                tensor.shapeSignature = [*[-1] * (len(tensor.shape) - 1), tensor.shape[-1]]

    @cached_property
    def _path(self) -> Path:
        return flatbuffer.write(self._model, self._scratch / "prepared.tflite")

    def choose_opset(self, asked: int | None) -> int:
        if asked and asked < _PER_CHANNEL_OPSET and self._is_quantised:
            message = f"Opset {asked} is too old for a quantised model."
            hint = f"Ask for opset {_PER_CHANNEL_OPSET} or later, or leave `opset` out."
            raise ModelkilnError("invalid_options", message, hint, suggested_options=[{"opset": _PER_CHANNEL_OPSET}])
        return asked or DEFAULT_OPSET

    def export(self, shapes: Shapes, opset: int, steps: Collection[str], exposed: Sequence[str] = ()) -> Export:
        tensors = self._model.subgraphs[0].tensors
        results = self._outputs | {probe_name(name): self._probes[name] for name in exposed}
        inputs, outputs = (
            [flatbuffer.name_of(tensors[number]) for number in side.values()] for side in (self._inputs, results)
        )
        try:
            with repairs.applied({}, with_fusion=FUSION in steps), self._keeping_transposes():
                converted = tfonnx.process_tf_graph(
                    None,
                    opset=min(opset, NEWEST_OPSET),
                    input_names=inputs,
                    output_names=outputs,
                    tflite_path=str(self._path),
                )
                export = as_export(converted, steps)
        except Exception as error:  # tf2onnx raises whatever it trips over.
            raise ExportError(
                "unsupported_op", f"The exporter cannot convert this model: {gist(error)}", USE_ITS_SOURCE
            ) from error
        return export.finished_with(lambda model: self._finish(model, list(results), opset))

    def _keeping_transposes(self) -> contextlib.AbstractContextManager[Any]:
        """Stop tf2onnx from making a reshape of the swap of time with a batch of one, which could then not be freed."""
        if not self._is_recurrent:
            return contextlib.nullcontext()
        return mock.patch.object(TransposeOptimizer, "post_optimize_action", lambda _optimiser: None)

    def _finish(self, model: ir.Model, outputs: list[str], opset: int) -> ir.Model:
        refuse_leftovers(model, USE_ITS_SOURCE)
        RenameIoPass(list(self._inputs), outputs)(model)
        (DequantiseByCastPass if self._has_float_layers else UnsignedWeightsPass)()(model)
        return ChangeOpsetPass(opset)(model).model
