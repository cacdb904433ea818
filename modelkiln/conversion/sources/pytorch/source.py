"""Run a PyTorch program as the original, and export it."""

import contextlib
import logging
import re
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch

from modelkiln.contract.errors import gist
from modelkiln.contract.options import DEFAULT_OPSET
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.relaxed_shapes import RelaxedShapes
from modelkiln.conversion.passes.opset import at_opset
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.recognise.found import Kind
from modelkiln.conversion.sources.exported import WholeModelOnly, name_ends, refuse_leftovers
from modelkiln.conversion.sources.interface import (
    Context,
    Effort,
    Export,
    ExportError,
    Shapes,
    Source,
    Tensors,
    Traits,
)
from modelkiln.conversion.sources.onnx.cutting import batch_axes
from modelkiln.conversion.sources.pytorch.exported_program import ExportedProgram
from modelkiln.conversion.sources.pytorch.first_run import first_run, run_program, with_what_was_asked
from modelkiln.conversion.sources.pytorch.program import RANDOM, Program
from modelkiln.conversion.sources.pytorch.torchscript import TorchScript

_REPLACE_IT = "Replace that operator in the model's code and save it again, or try another `opset`."
_UNSUPPORTED = re.compile(r"operator '?(\w+::\w+)|No ONNX function found for <OpOverload\(op='([\w.]+)'")
_RESOLUTIONS = {"float16": 2**-10}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}

_log = logging.getLogger(__name__)


def load(found: FoundModel, context: Context) -> Source:
    context.refuse_options("constants", "signature", "moving_averages")
    is_script = found.main.kind is Kind.TORCHSCRIPT
    program = TorchScript(found.main) if is_script else ExportedProgram(found.main, context.scratch)
    context.findings.operators = dict(program.operators.most_common())
    context.findings.decisions += program.changes
    context.findings.inputs = [spec.model_copy(update={"dtype": spec.dtype or "float32"}) for spec in program.inputs]
    return TorchSource(program, context)


class TorchSource(WholeModelOnly):
    def __init__(self, program: Program, context: Context) -> None:
        self._program, self._opset_was_asked = program, context.options.opset is not None
        self._exports: dict[str, ir.Model] = {}
        own = with_what_was_asked(program.inputs, context.options)
        self.inputs, self._examples, results = first_run(program, own)
        self._result_names = [name + "_output" * any(name == spec.name for spec in own) for name in results]
        specs = {
            name: TensorSpec(name=name, dtype=array.dtype.name, shape=None)
            for name, array in zip(self._result_names, results.values(), strict=True)
        }
        asked = dict.fromkeys(match_name(name, specs, "output") for name in context.options.outputs)
        self.outputs = [specs[name] for name in asked or specs]
        self.traits = Traits(
            random_operators=sorted(RANDOM & program.operators.keys()),
            resolution=max(_RESOLUTIONS.get(spec.dtype, 0) for spec in (*self.inputs, *self.outputs)),
            reference_changes=program.changes,
        )
        if _RECURRENT & program.operators.keys():
            with contextlib.suppress(ExportError):
                saved = {
                    spec.name: list(example.shape) for spec, example in zip(self.inputs, self._examples, strict=True)
                }
                self.traits.batch_axes = batch_axes(self.export(saved, self.choose_opset(None), Effort.LITERAL).model)
        relaxed = RelaxedShapes(self.inputs, context.options, self.traits.batch_axes)
        self.inputs, self.traits.saved_shapes = relaxed.inputs, relaxed.saved_shapes

    def choose_opset(self, asked: int | None) -> int:
        return asked or max(DEFAULT_OPSET, self._program.opset)

    def export(self, shapes: Shapes, opset: int, effort: Effort, exposed: Sequence[str] = ()) -> Export:
        key = repr((shapes, opset))
        if key not in self._exports:
            self._exports[key] = self._export(shapes, opset)
        return Export(self._exports[key].clone())

    def _export(self, shapes: Shapes, opset: int) -> ir.Model:
        # The exporter runs the examples, and bakes in the sizes that are not free.
        examples = [
            torch.zeros(
                [size if isinstance(size, int) else own for size, own in zip(shape, example.shape, strict=True)],
                dtype=example.dtype,
            )
            for shape, example in zip(shapes.values(), self._examples, strict=True)
        ]
        try:
            model = self._program.export(examples, shapes, max(opset, self._program.opset))
        except Exception as error:  # The exporters raise whatever they trip over.
            raise _refusal(error) from error
        refuse_leftovers(model, _REPLACE_IT)
        own_names = {spec.name for spec in self._program.inputs} | set(shapes)
        if len(model.graph.inputs) < len(shapes):  # The exporter drops inputs that the model ignores.
            kept = {value.name: value for value in model.graph.inputs if value.name in own_names}
            model.graph.inputs[:] = [
                kept.get(spec.name) or ir.val(spec.name, ir.DataType.from_numpy(np.dtype(spec.dtype)))
                for spec in self.inputs
            ]
        if len(model.graph.outputs) != len(self._result_names):
            raise ExportError(
                "unsupported_op",
                "The model returns a list or other values than tensors.",
                "Return a tuple or a dictionary of tensors.",
            )
        name_ends(model, list(shapes), self._result_names)
        by_name = {value.name: value for value in model.graph.outputs}
        model.graph.outputs[:] = [by_name[spec.name] for spec in self.outputs]
        try:
            return at_opset(model, opset)
        except ExportError:
            if self._opset_was_asked:
                raise
            return model

    def run(self, feed: Tensors) -> Tensors:
        results = run_program(self._program, [torch.from_numpy(np.array(feed[spec.name])) for spec in self.inputs])
        named = dict(zip(self._result_names, results.values(), strict=True))
        return {spec.name: named[spec.name] for spec in self.outputs}


def _refusal(error: BaseException) -> ExportError:
    _log.exception("The PyTorch exporter failed")
    while error.__cause__:
        error = error.__cause__
    if found := _UNSUPPORTED.search(str(error)):
        operator = found[1] or found[2]
        return ExportError(
            "unsupported_op",
            f"{operator} cannot be converted to ONNX: {gist(error, 200)}",
            _REPLACE_IT,
            operators={operator: []},
        )
    return ExportError("unsupported_op", f"PyTorch's exporter cannot convert this model: {gist(error)}", _REPLACE_IT)
