"""Run a PyTorch program as the original, and export it."""

import contextlib
import itertools
import logging
import re
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
import torch

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.options import DEFAULT_OPSET, InputOption, Options
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.input_shapes import asked_inputs, normal_dtype
from modelkiln.conversion.names import match_name
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.recognise.found import Kind
from modelkiln.conversion.resizing import Loosened
from modelkiln.conversion.rewrite.opsets import at_opset
from modelkiln.conversion.rewrite.shapes import BATCH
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
from modelkiln.conversion.sources.onnx.ends import batch_axes
from modelkiln.conversion.sources.pytorch.exported_program import ExportedProgram
from modelkiln.conversion.sources.pytorch.program import RANDOM, Program, named_results
from modelkiln.conversion.sources.pytorch.torchscript import TorchScript

_REPLACE_IT = "Replace that operator in the model's code and save it again, or try another `opset`."
_EXAMPLE_SIZES = (32, 64, 224, 12, 512)
_EXAMPLE_BATCHES = (2, 1)  # An exporter takes a size of 1 for broadcasting, so that comes second.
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
        own = _with_what_was_asked(program.inputs, context.options)
        self.inputs, self._examples, results = _first_run(program, own)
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
        loosened = Loosened(self.inputs, context.options, self.traits.batch_axes)
        self.inputs, self.traits.saved_shapes = loosened.inputs, loosened.saved_shapes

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
        results = _run(self._program, [torch.from_numpy(np.array(feed[spec.name])) for spec in self.inputs])
        named = dict(zip(self._result_names, results.values(), strict=True))
        return {spec.name: named[spec.name] for spec in self.outputs}


def _run(program: Program, tensors: Sequence[torch.Tensor]) -> Tensors:
    try:
        with torch.no_grad():
            return named_results(program.call(tensors))
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError, torch.jit.Error) as error:
        lines = str(error).split("\n\nWhile executing")[0].strip().splitlines()
        raise RunError(gist(Exception(lines[-1] if lines else error))) from error


def _with_what_was_asked(inputs: list[TensorSpec], options: Options) -> list[TensorSpec]:
    """An argument's name is often an accident of the code, so inputs that match none by name go by position."""
    names = {spec.name for spec in inputs}
    if len(options.inputs) == len(inputs) and names.isdisjoint(entry.name for entry in options.inputs):
        inputs = [
            spec.model_copy(update={"name": entry.name}) for spec, entry in zip(inputs, options.inputs, strict=True)
        ]
    asked = asked_inputs(inputs, options)
    inputs = [_completed(spec, asked[spec.name]) if spec.name in asked else spec for spec in inputs]
    if lacking := [spec.name for spec in inputs if spec.shape is None]:
        example = ", ".join(f'{{"name": "{name}", "shape": ["batch", 3, 224, 224]}}' for name in lacking)
        raise ModelkilnError(
            "needs_options",
            f"A scripted module does not say what shape {listed(lacking)} has.",
            f'Give it, with a `dtype` unless that is float32 or int64: {{"inputs": [{example}]}}.',
        )
    return inputs


def _completed(spec: TensorSpec, asked: InputOption) -> TensorSpec:
    shape = asked.shape if spec.shape is None else spec.shape
    return TensorSpec(name=spec.name, dtype=spec.dtype or normal_dtype(asked.dtype or ""), shape=shape)


def _first_run(program: Program, inputs: list[TensorSpec]) -> tuple[list[TensorSpec], list[torch.Tensor], Tensors]:
    """Finds types and sizes that the program takes. Only running it shows what it returns."""
    refusal = None
    for typed in _typings(inputs):
        for batch, size in itertools.product(_EXAMPLE_BATCHES, _EXAMPLE_SIZES):
            examples = [_example(spec, batch, size) for spec in typed]
            try:
                return typed, examples, _run(program, examples)
            except RunError as error:
                refusal = refusal or error
            if all(isinstance(entry, int) for spec in typed for entry in spec.shape or ()):
                break
    shapes = listed(f"{spec.name} {spec.shape}" for spec in inputs)
    raise ModelkilnError(
        "invalid_options",
        f"The model does not run on {shapes}: {refusal}",
        "Correct the `shape` or `dtype` in `inputs`.",
    )


def _typings(inputs: list[TensorSpec]) -> Iterator[list[TensorSpec]]:
    choices = [[spec.dtype] if spec.dtype else ["float32", "int64"] for spec in inputs]
    for dtypes in itertools.islice(itertools.product(*choices), 16):
        yield [spec.model_copy(update={"dtype": dtype}) for spec, dtype in zip(inputs, dtypes, strict=True)]


def _example(spec: TensorSpec, batch: int, size: int) -> torch.Tensor:
    dtype = getattr(torch, spec.dtype, None)
    if not isinstance(dtype, torch.dtype) or dtype == torch.bfloat16:
        message = f"{spec.name} is {spec.dtype}, which cannot be fed to both PyTorch and ONNX Runtime."
        raise ModelkilnError("invalid_options", message, "Use float32, float16, int64, int32, uint8 or bool.")
    shape = spec.shape or []
    sizes = [
        entry if isinstance(entry, int) else batch if entry == BATCH or (axis == 0 and BATCH not in shape) else size
        for axis, entry in enumerate(shape)
    ]
    return torch.ones(sizes, dtype=dtype)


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
