"""A scripted or traced module."""

import contextlib
import itertools
import logging
import re
import zipfile
from collections.abc import Collection, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch._export.converter import TS2EPConverter

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.options import MIN_OPSET
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.tensors import Shapes
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.recognise.pickles import HOW_TO_SAVE
from modelkiln.conversion.sources.pytorch.analysis.dataflow import Call, Dataflow
from modelkiln.conversion.sources.pytorch.analysis.script_reader import read_script
from modelkiln.conversion.sources.pytorch.analysis.training import Switches
from modelkiln.conversion.sources.pytorch.edits.probe import run_graph
from modelkiln.conversion.sources.pytorch.edits.ranks import fix_ranks
from modelkiln.conversion.sources.pytorch.edits.training import fold_attributes, switch_off_in_script
from modelkiln.conversion.sources.pytorch.edits.view_writes import rewrite_view_writes
from modelkiln.conversion.sources.pytorch.eval_mode import EvalMode
from modelkiln.conversion.sources.pytorch.exported_program import to_onnx
from modelkiln.conversion.sources.pytorch.program import Weights, dtype_name
from modelkiln.conversion.sources.pytorch.traced_inputs import read_traced_inputs
from modelkiln.conversion.sources.pytorch.translations import Untranslatable, symbolics_registered

_NEWEST_OPSET = 20
_SCRIPTED_CODE = re.compile(rb"self\.training\b|\.nn\.functional\.|: Final\[|^ +if ", re.MULTILINE)

_log = logging.getLogger(__name__)


class TorchScript:
    """A module from a file that `refuse_unsafe_torchscript` has accepted."""

    example: list[torch.Tensor] | None = None

    def __init__(self, file: File, asked_inputs: Collection[str] = ()) -> None:
        """`asked_inputs` may name arguments that have a default, which are otherwise left at it."""
        self._module = _load(file)
        self.has_training_flags = any(getattr(part, "training", False) for part in self._module.modules())
        torch._C._jit_pass_inline(self._module.forward.graph)
        self._parameters = self._module.forward.schema.arguments[1:]
        traced = read_traced_inputs(file)
        self.inputs = _inputs(self._parameters, traced or [], file, asked_inputs)
        self.is_scripted = traced is None and _has_scripted_code(file)
        self.opset = max([MIN_OPSET, *map(_oldest_opset_for, self.dataflow().graph.all_calls())])
        self._mode: EvalMode | None = None
        self._is_ready_for_export = False
        self._failure: Exception | None = None

    def dataflow(self) -> Dataflow:
        flow, names = read_script(self._module), {spec.name for spec in self.inputs}
        pairs = zip(flow.graph.inputs, self._parameters, strict=False)
        flow.graph.inputs = [value for value, entry in pairs if entry.name in names]
        return flow

    def weights(self) -> Weights:
        return dict(self._module.state_dict())

    def parameter_names(self) -> list[str]:
        return [name for name, _ in self._module.named_parameters()]

    def unused_parts(self) -> list[Edit]:
        edits, names = [], {spec.name for spec in self.inputs}
        if fixed := [entry for entry in self._parameters if entry.name not in names]:
            settings = listed(f"{entry.name}={entry.default_value!r}" for entry in fixed)
            summary = (
                f"Left {settings}, as the defaults of forward() have it. To make an input of a tensor among them, name "
                "it in `inputs` with its shape. For another value of the rest, save a module that passes it."
            )
            evidence = "A call without them gets the same."
            edits.append(Edit.assumed("constant", summary, evidence, [entry.name for entry in fixed]).on_both_sides())
        methods = [name for name in self._module._c._method_names() if not name.startswith(("forward", "_"))]
        if methods:
            summary = f"Converted forward(), and not the module's other methods: {listed(methods)}."
            edits.append(Edit.inferred("signature_choice", summary, "Calling the module calls forward().", methods))
        return edits

    def as_reference(self, is_eval: bool, switches: Switches) -> None:
        if is_eval:
            self._module.eval()
        mode = EvalMode(switches)
        self._mode = mode if any(call.operator in mode.forms for call in self.dataflow().graph.all_calls()) else None

    def resolve_flags(self, is_eval: bool) -> None:
        graph, names = self._module.forward.graph, {spec.name for spec in self.inputs}
        for value, entry in zip(list(graph.inputs())[1:], self._parameters, strict=True):
            if entry.name not in names:
                with graph.insert_point_guard(next(iter(graph.nodes()), graph.return_node())):
                    value.replaceAllUsesWith(graph.insertConstant(entry.default_value))
            else:  # An optional tensor that is an input is always given.
                value.setType(torch.TensorType.get())
        fold_attributes(self._module, is_training=False if is_eval else None)

    def switch_off(self, switches: Switches) -> None:
        switch_off_in_script(self._module, switches)

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.jit._fuser.optimized_execution(False))  # Fused runs would round differently.
            if self._mode:
                stack.enter_context(torch.inference_mode())
                stack.enter_context(self._mode)
            return self._module(*self._arguments(tensors))

    def after_a_call(self, tensors: Sequence[torch.Tensor]) -> Dataflow:
        run_graph(self._module.forward.graph.copy(), self._module, self._arguments(tensors))
        return self.dataflow()

    def _arguments(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        given = {spec.name: tensor for spec, tensor in zip(self.inputs, tensors, strict=True)}
        return [given.get(entry.name, entry.default_value) for entry in self._parameters]

    def _make_ready_for_export(self, examples: Sequence[torch.Tensor]) -> None:
        graph, names = self._module.forward.graph, {spec.name for spec in self.inputs}
        fix_ranks(self._module, self._arguments([example.clone() for example in examples]))
        rewrite_view_writes(self._module, self._arguments([example.clone() for example in examples]))
        self._return_a_tuple()
        if defaulted := [position for position, entry in enumerate(self._parameters, 1) if entry.name not in names]:
            # The exporter calls the module, which passes the defaults. So it is compiled while its graph takes them.
            self.call([example.clone() for example in examples])
            for position in reversed(defaulted):
                graph.eraseInput(position)
        self._is_ready_for_export = True

    def _return_a_tuple(self) -> None:
        """Make a module that returns a dictionary return its values, since the exporter takes no dictionary."""
        graph = self._module.forward.graph
        if (result := next(graph.outputs()).node()).kind() == "prim::DictConstruct":
            values = list(result.inputs())[1::2]
            graph.eraseOutput(0)
            for value in values:
                graph.registerOutput(value)
            graph.makeMultiOutputIntoTuple()

    def export(self, examples: Sequence[torch.Tensor], shapes: Shapes, opset: int) -> ir.Model:
        if self._failure:
            raise self._failure
        if not self._is_ready_for_export:
            try:
                self._make_ready_for_export(examples)
            except Exception as error:  # The graph may be half edited, so no later attempt may export it.
                self._failure = error
                raise
        free = {
            name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
            for name, shape in shapes.items()
        }
        try:
            return self._export(examples, free, opset)
        except (RuntimeError, Untranslatable) as refusal:
            # The newer exporter has more operators, and loses no ranks.
            _log.exception("The TorchScript exporter failed")
            try:
                program = TS2EPConverter(self._module, tuple(examples)).convert()
                return to_onnx(program, opset)
            except Exception:
                _log.exception("So did torch.export")
                raise refusal from None

    def _export(self, examples: Sequence[torch.Tensor], free: dict[str, dict[int, str]], opset: int) -> ir.Model:
        path = onnx_files.new_path()
        opset = min(opset, _NEWEST_OPSET)
        with symbolics_registered(opset):
            torch.onnx.export(
                self._module,
                tuple(examples),
                str(path),
                input_names=list(free),
                dynamic_axes=free,
                opset_version=opset,
                dynamo=False,
            )
        return onnx_files.load(path)


def _load(file: File) -> Any:
    try:
        return torch.jit.load(file.path, map_location="cpu")  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        if "Unknown builtin op" in str(error) or "Unknown type name" in str(error):
            message = f"{file.name} uses an operator from outside PyTorch: {gist(error, 120)}"
            hint = "Export it with torch.onnx.export where that library is installed, and upload the ONNX model."
            raise ModelkilnError("unsupported_op", message, hint) from error
        raise file.damaged(gist(error)) from error


def _oldest_opset_for(call: Call) -> int:
    """Scattering learnt to keep the largest or the least value later than the default opset."""
    takes_the_largest = "embedding_bag" in call.operator and call.arguments.get("mode") not in (0, 1)
    return 18 if takes_the_largest or call.arguments.get("reduce") in ("amax", "amin") else MIN_OPSET


def _has_scripted_code(file: File) -> bool:
    """Whether it has code that tracing never writes. Old traces hold no inputs, so their lack proves nothing."""
    with zipfile.ZipFile(file.path) as archive:
        return any(_SCRIPTED_CODE.search(archive.read(name)) for name in archive.namelist() if name.endswith(".py"))


def _inputs(parameters: list[Any], example: list[Any], file: File, asked: Collection[str]) -> list[TensorSpec]:
    specs, odd = [], []
    for entry, traced in itertools.zip_longest(parameters, example[: len(parameters)]):
        kind = entry.type.getElementType() if entry.type.kind() == "OptionalType" else entry.type
        if entry.has_default_value() and entry.name not in asked and traced is None:
            continue
        if not isinstance(kind, torch.TensorType):
            odd.append(f"{entry.name}: {entry.type}")
        elif isinstance(traced, torch.Tensor):
            specs.append(TensorSpec(name=entry.name, dtype=dtype_name(traced.dtype), shape=list(traced.shape)))
        else:
            specs.append(TensorSpec(name=entry.name, dtype="", shape=None))
    if odd:
        message = f"{file.name} takes {', '.join(odd)}, and an ONNX model takes only tensors."
        raise ModelkilnError("unsupported_op", message, f"Wrap it in a module that takes tensors, then: {HOW_TO_SAVE}")
    return specs
