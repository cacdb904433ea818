"""A scripted or traced module."""

import contextlib
import functools
import logging
import re
import zipfile
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import gist, listed
from modelkiln.contract.options import MIN_OPSET
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.tensors import Shapes
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.sources.pytorch.analysis.dataflow import Call, Dataflow
from modelkiln.conversion.sources.pytorch.analysis.script_reader import CONSTANT, is_compiled, is_traced, read_script
from modelkiln.conversion.sources.pytorch.analysis.training import Switches, training_calls
from modelkiln.conversion.sources.pytorch.edits.hooks import inline_hooks
from modelkiln.conversion.sources.pytorch.edits.observers import drop_observers_in_script
from modelkiln.conversion.sources.pytorch.edits.preparation import prepare_for_export
from modelkiln.conversion.sources.pytorch.edits.probe import run_graph
from modelkiln.conversion.sources.pytorch.edits.script_state import with_explicit_state
from modelkiln.conversion.sources.pytorch.edits.training import fold_attributes, switch_off_in_script
from modelkiln.conversion.sources.pytorch.eval_mode import EvalMode
from modelkiln.conversion.sources.pytorch.exported_program import to_onnx
from modelkiln.conversion.sources.pytorch.libraries import refuse_missing_operators
from modelkiln.conversion.sources.pytorch.memory import Memory
from modelkiln.conversion.sources.pytorch.program import Weights
from modelkiln.conversion.sources.pytorch.quantised_kernels import QuantisedKernels
from modelkiln.conversion.sources.pytorch.script_arguments import ScriptArguments, required
from modelkiln.conversion.sources.pytorch.script_export import export_script
from modelkiln.conversion.sources.pytorch.traced_inputs import read_traced_inputs
from modelkiln.conversion.sources.pytorch.translations import Untranslatable

_NEWEST_OPSET = 20
_SCRIPTED_CODE = re.compile(rb"self\.training\b|\.nn\.functional\.|: Final\[|^ +if ", re.MULTILINE)

_log = logging.getLogger(__name__)


class TorchScript:
    """A module from a file that `refuse_unsafe_torchscript` has accepted."""

    example: list[torch.Tensor] | None = None
    kernels: QuantisedKernels | None = None
    exports_quickly = False  # It suits a fresh trace, which has no branches whose shapes would have to be joined.

    def __init__(self, file: File, asked_inputs: Collection[str] = ()) -> None:
        """`asked_inputs` may name arguments that have a default, which are otherwise left at it."""
        self._file, self._module = file, _load(file)
        self.memory = Memory(self)
        self._flow: Dataflow | None = None  # Until the graph or what it stores is changed.
        self.has_training_flags = any(getattr(part, "training", False) for part in self._module.modules())
        torch._C._jit_pass_inline(self._module.forward.graph)
        traced = read_traced_inputs(file)
        self._arguments = ScriptArguments(self._module.forward.schema.arguments[1:], traced or [], asked_inputs, file)
        self.inputs = self._arguments.inputs
        nodes = [call.node for call in self.dataflow().graph.all_calls()]
        has_code = traced is None and (any(map(is_compiled, nodes)) or _has_scripted_code(file))
        self.is_scripted = has_code and not self._has_a_part_traced_in_training()
        self.has_traced_code = not has_code or any(map(is_traced, nodes))
        self.opset = max([MIN_OPSET, *map(_oldest_opset_for, self.dataflow().graph.all_calls())])
        self._mode: EvalMode | None = None
        self._is_ready_for_export = False
        self._failure: Exception | None = None

    def _has_a_part_traced_in_training(self) -> bool:
        """A script may call a traced module, which holds only the mode that it was traced in."""
        parts = (part for part in self._module.modules() if getattr(part, "training", False))
        graphs = (part._c._get_method("forward").graph for part in parts if part._c._has_method("forward"))
        wired = (each.call.node for each in training_calls(self.dataflow()))
        return any(map(is_traced, [*(node for graph in graphs for node in graph.nodes()), *wired]))

    def dataflow(self) -> Dataflow:
        """The elements of a tuple all have the tuple as their value among the inputs."""
        if self._flow is None:  # A scripted transformer has thousands of nodes for each layer.
            self._flow, inputs_of = read_script(self._module), self._arguments.inputs_of
            pairs = zip(self._flow.graph.inputs, self._arguments.parameters, strict=False)
            self._flow.graph.inputs = [value for value, entry in pairs for _ in inputs_of.get(entry.name, ())]
        return self._flow

    def weights(self) -> Weights:
        return dict(self._module.state_dict())

    def share_parameters(self, contents: Weights) -> None:
        """Make its parameters views of these tensors, whatever their shapes were."""
        for name, parameter in self._module.named_parameters():
            parameter.data = contents[name]
        self._flow = None

    def parameter_names(self) -> list[str]:
        return [name for name, _ in self._module.named_parameters()]

    def unused_parts(self) -> list[Edit]:
        edits = []
        if fixed := self._arguments.defaulted:
            settings = listed(f"{entry.name}={entry.default_value!r}" for entry in fixed)
            summary = (
                f"Left {settings}, as in the defaults of forward(). To make a tensor argument an input, name it in "
                "`inputs` with its shape. To change any other argument, save a wrapper module that passes the value."
            )
            evidence = "A call without those arguments uses the same defaults."
            edits.append(Edit.assumed("constant", summary, evidence, [entry.name for entry in fixed]).on_both_sides())
        if self.has_traced_code:
            summary = "Converted the path that tracing recorded. The file holds no other branch of the code."
            edits.append(Edit.inferred("branch_removed", summary, "A trace records operators, and not Python's `if`."))
        methods = [name for name in self._module._c._method_names() if not name.startswith(("forward", "_"))]
        if methods:
            summary = f"Converted forward(), and not the module's other methods: {listed(methods)}."
            edits.append(Edit.inferred("signature_choice", summary, "Calling the module calls forward().", methods))
        return edits

    def size_limits(self) -> list[Edit]:
        return []

    def as_reference(self, is_eval: bool, switches: Switches) -> None:
        if is_eval:
            self._module.eval()
        mode, kernels = EvalMode(switches), QuantisedKernels(self.dataflow())
        self.kernels = kernels if kernels.forms else None
        self._mode = mode if any(call.name in mode.forms for call in self.dataflow().graph.all_calls()) else None

    def resolve_flags(self, is_eval: bool) -> None:
        inline_hooks(self._module)
        graph = self._module.forward.graph
        for value, entry in zip(list(graph.inputs())[1:], self._arguments.parameters, strict=True):
            if entry.name not in self._arguments.inputs_of:
                with graph.insert_point_guard(next(iter(graph.nodes()), graph.return_node())):
                    value.replaceAllUsesWith(graph.insertConstant(entry.default_value))
            else:  # An optional argument that is an input is always given.
                value.setType(required(entry.type))
        fold_attributes(self._module, is_training=False if is_eval else None)
        self._flow = None

    def switch_off(self, switches: Switches) -> None:
        drop_observers_in_script(self._module.forward.graph, self.dataflow(), switches)
        switch_off_in_script(self._module, switches)
        self._flow = None

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.jit._fuser.optimized_execution(False))  # Fused runs would round differently.
            if self._mode:
                stack.enter_context(torch.inference_mode())
            for mode in filter(None, (self.kernels, self._mode)):
                stack.enter_context(mode)
            return self._module(*self._arguments.with_defaults(tensors))

    def after_a_call(self, tensors: Sequence[torch.Tensor]) -> Dataflow:
        run_graph(self._module.forward.graph.copy(), self._module, self._arguments.with_defaults(tensors))
        self._flow = None
        return self.dataflow()

    def read(self, name: str) -> Any:
        if name.startswith(CONSTANT):
            return next(content for value, content in self.dataflow().stored.items() if value.name == name)
        return self._owner_of(name).getattr(name.rpartition(".")[2])

    def write(self, name: str, content: Any) -> None:
        if not name.startswith(CONSTANT):  # A trace holds a plain attribute as one, which it only writes in place.
            self._owner_of(name).setattr(name.rpartition(".")[2], content)

    def _owner_of(self, name: str) -> Any:
        return functools.reduce(lambda module, part: module.getattr(part), name.split(".")[:-1], self._module._c)

    def expose_state(self, forms: Mapping[str, Any], specs: Sequence[TensorSpec]) -> None:
        self._module = with_explicit_state(self._module, self._arguments, forms)
        self._arguments = ScriptArguments(self._module.forward.schema.arguments[1:], [], (), self._file)
        self.inputs, self._flow = [*self.inputs, *specs], None

    def export(self, examples: Sequence[torch.Tensor], shapes: Shapes, opset: int) -> ir.Model:
        if self._failure:
            raise self._failure
        results = None
        if not self._is_ready_for_export:
            self._flow, self._is_ready_for_export = None, True
            try:
                results = prepare_for_export(self._module, self._arguments, examples, self.has_traced_code)
            except Exception as error:  # The graph may be half edited, so no later attempt may export it.
                self._failure = error
                raise
        free = {
            name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
            for name, shape in shapes.items()
        }
        try:
            return self._export(examples, results, free, opset)
        except (RuntimeError, Untranslatable) as refusal:
            # The newer exporter has more operators, and loses no ranks.
            _log.exception("The TorchScript exporter failed")
            try:
                from torch._export.converter import TS2EPConverter  # It takes seconds to import.

                program = TS2EPConverter(self._module, tuple(self._arguments.given(examples).values())).convert()
                return to_onnx(program, opset)
            except Exception:
                _log.exception("So did torch.export")
                raise refusal from None

    def _export(
        self, examples: Sequence[torch.Tensor], results: Any, free: dict[str, dict[int, str]], opset: int
    ) -> ir.Model:
        return export_script(
            self._module,
            [*self._arguments.given(examples).values()],
            free,
            min(opset, _NEWEST_OPSET),
            is_quick=self.exports_quickly,
            results=results if self.exports_quickly else None,
        )


def _load(file: File) -> Any:
    try:
        return torch.jit.load(file.path, map_location="cpu")  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        refuse_missing_operators(file, str(error))
        raise file.damaged(gist(error)) from error


def _oldest_opset_for(call: Call) -> int:
    """Scattering learnt to keep the largest or the least value later than the default opset."""
    takes_the_largest = "embedding_bag" in call.operator and call.arguments.get("mode") not in (0, 1)
    return 18 if takes_the_largest or call.arguments.get("reduce") in ("amax", "amin") else MIN_OPSET


def _has_scripted_code(file: File) -> bool:
    """Whether it has code that tracing never writes. Old traces hold no inputs, so their lack proves nothing."""
    with zipfile.ZipFile(file.path) as archive:
        return any(_SCRIPTED_CODE.search(archive.read(name)) for name in archive.namelist() if name.endswith(".py"))
