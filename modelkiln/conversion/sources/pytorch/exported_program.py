"""A `.pt2` archive from torch.export.save()."""

import functools
import re
import tempfile
import zipfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch.export.graph_signature import InputKind, OutputKind, SymIntArgument, TensorArgument
from torch.fx.experimental.symbolic_shapes import PendingUnbackedSymbolNotFound
from torch.utils import _pytree as pytree

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.report import Dimension, TensorSpec
from modelkiln.conversion.core.tensors import BATCH, Shapes
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.sources.pytorch.analysis.dataflow import Dataflow
from modelkiln.conversion.sources.pytorch.analysis.input_facts import offset_inputs
from modelkiln.conversion.sources.pytorch.analysis.program_reader import read_program
from modelkiln.conversion.sources.pytorch.analysis.training import LoweredDropout, Switches, lowered_dropouts
from modelkiln.conversion.sources.pytorch.edits.clamp_bounds import unify_clamp_bounds
from modelkiln.conversion.sources.pytorch.edits.complex_numbers import program_as_real
from modelkiln.conversion.sources.pytorch.edits.doubles import restore_doubles
from modelkiln.conversion.sources.pytorch.edits.observers import drop_observers_in_program
from modelkiln.conversion.sources.pytorch.edits.program_state import expose_state_in_program
from modelkiln.conversion.sources.pytorch.edits.training import switch_off_in_program
from modelkiln.conversion.sources.pytorch.eval_mode import EvalInterpreter, EvalMode
from modelkiln.conversion.sources.pytorch.libraries import refuse_missing_operators
from modelkiln.conversion.sources.pytorch.memory import Memory
from modelkiln.conversion.sources.pytorch.program import Weights, dtype_name
from modelkiln.conversion.sources.pytorch.quantised_kernels import QuantisedKernels
from modelkiln.conversion.sources.pytorch.size_limits import SizeLimits
from modelkiln.conversion.sources.pytorch.translations import translation_table

_CONTAINER_TYPE = re.compile(rb'\\"type\\": \\"((?!builtins\.|collections\.)[\w.]+)\\"')


class ExportedProgram:
    """A program from a file that `refuse_unsafe_export` has accepted."""

    opset = 18
    is_scripted = has_training_flags = False
    has_traced_code = True
    kernels: QuantisedKernels | None = None  # It cannot hold packed weights.

    def __init__(self, file: File) -> None:
        _stand_in_for_containers(file)
        link = Path(tempfile.mkdtemp()) / "model.pt2"  # The loader goes by the name.
        link.symlink_to(file.path.resolve())
        try:
            self._program = torch.export.load(link)
        except Exception as error:  # It raises whatever it trips over.
            refuse_missing_operators(file, str(error))
            raise file.damaged(f"PyTorch {torch.__version__} cannot load it: {gist(error)}") from error
        saved, guards = self._program._example_inputs, self._program._guards_code
        # Guards are Python source, which running or exporting the program would execute.
        self._program._guards_code, self._program._example_inputs = [], None
        self._user_inputs = [
            spec.arg for spec in self._program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT
        ]
        examples = {node.name: node.meta.get("val") for node in self._program.graph.find_nodes(op="placeholder")}
        if sizes := [arg.name for arg in self._user_inputs if isinstance(arg, SymIntArgument)]:
            message = f"{file.name} takes the integer {listed(sizes)}, and an ONNX model takes only tensors."
            raise ModelkilnError(
                "unsupported_op", message, "Pass it as a tensor or make it a constant, and export the model again."
            )
        tensors = {arg.name: examples[arg.name] for arg in self._user_inputs if isinstance(arg, TensorArgument)}
        self.inputs = _specs(tensors, offset_inputs(self.dataflow(), list(tensors)))
        self._sizes = SizeLimits(self.inputs, tensors, self._program.range_constraints, guards)
        _forget_derived_ranges(self._program, tensors)
        self.example = [leaf for leaf in pytree.tree_leaves(saved) if isinstance(leaf, torch.Tensor)] or None
        self._mode, self._dropouts = EvalMode(Switches(noise=False, statistics=False)), list[LoweredDropout]()
        self.memory = Memory(self)

    def dataflow(self) -> Dataflow:
        return read_program(self._program)

    def weights(self) -> Weights:
        return dict(self._program.state_dict)

    def parameter_names(self) -> list[str]:
        return list(self._program.graph_signature.parameters)

    def unused_parts(self) -> list[Edit]:
        fixed = [arg for arg in self._user_inputs if not isinstance(arg, TensorArgument)]
        if not fixed:
            return []
        summary = f"The program was exported for {listed(f'{arg.name}={arg.value!r}' for arg in fixed)} only."
        evidence = "torch.export fixes each argument that is not a tensor."
        return [Edit.inferred("constant", summary, evidence, [arg.name for arg in fixed])]

    def size_limits(self) -> list[Edit]:
        return self._sizes.edits(self.call)

    def as_reference(self, is_eval: bool, switches: Switches) -> None:
        self._mode, self._dropouts = EvalMode(switches), lowered_dropouts(self.dataflow()) if switches.noise else []

    def resolve_flags(self, is_eval: bool) -> None:
        """A program has no flags: exporting has resolved them."""

    def switch_off(self, switches: Switches) -> None:
        drop_observers_in_program(self.dataflow(), switches)
        switch_off_in_program(self._program, switches)

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        results, stored = self._interpret(tensors), self._program.state_dict | self._program.constants
        # A functional graph returns the updates of its buffers. One may be the old contents of another.
        updates = [
            (stored[spec.target], result.clone())
            for spec, result in results
            if spec.kind != OutputKind.USER_INPUT_MUTATION and spec.target in stored
        ]
        for buffer, update in updates:
            buffer.detach().copy_(update)
        own = [result for spec, result in results if spec.kind == OutputKind.USER_OUTPUT]
        return pytree.tree_unflatten(own, self._program.call_spec.out_spec)

    def after_a_call(self, tensors: Sequence[torch.Tensor]) -> Dataflow:
        self.call(tensors)
        return self.dataflow()

    def read(self, name: str) -> Any:
        return self._holder_of(name)[name]

    def write(self, name: str, content: Any) -> None:
        self._holder_of(name)[name] = content

    def _holder_of(self, name: str) -> Any:
        return self._program.state_dict if name in self._program.state_dict else self._program.constants

    def expose_state(self, forms: Mapping[str, Any], specs: Sequence[TensorSpec]) -> None:
        names = expose_state_in_program(self._program, list(forms))
        pairs = zip(specs, names, strict=True)
        self.inputs = [*self.inputs, *(spec.model_copy(update={"name": name}) for spec, name in pairs)]

    def _interpret(self, tensors: Sequence[torch.Tensor]) -> list[tuple[Any, Any]]:
        """Interpret the graph with its weights given as inputs, so that no source is generated from the upload."""
        program, given = self._program, iter(tensors)
        state = program.state_dict | program.constants

        def argument(spec: Any) -> Any:
            if spec.kind == InputKind.USER_INPUT:
                return next(given) if isinstance(spec.arg, TensorArgument) else spec.arg.value
            return state[spec.target]

        interpreter = EvalInterpreter(program.graph_module, self._mode, self._dropouts)
        results = interpreter.run(*map(argument, program.graph_signature.input_specs), enable_io_processing=False)
        return list(zip(program.graph_signature.output_specs, results, strict=True))

    def export(self, examples: Sequence[torch.Tensor], shapes: Shapes, opset: int) -> ir.Model:
        model, names = to_onnx(self._program, opset), {spec.name for spec in self.inputs}
        model.graph.inputs[:] = [value for value in model.graph.inputs if value.name in names]
        return model


def to_onnx(program: torch.export.ExportedProgram, opset: int) -> ir.Model:
    unify_clamp_bounds(program)
    program = program_as_real(program)
    version = max(opset, ExportedProgram.opset)
    export = functools.partial(
        torch.onnx.export,
        program,
        opset_version=version,
        dynamo=True,
        optimize=False,
        verbose=False,
        custom_translation_table=translation_table(version),
    )
    try:
        exported = export()
    except torch.onnx.OnnxExporterError as error:
        # The first export of a loaded program trips on a size that depends on data, and clears it in doing so.
        if not isinstance(error.__cause__, PendingUnbackedSymbolNotFound):
            raise
        exported = export()
    assert exported is not None
    model: ir.Model = exported.model
    restore_doubles(model, program)
    ClearMetadataAndDocStringPass()(model)  # Stack traces, with the paths of the author's machine.
    return model


def _forget_derived_ranges(program: torch.export.ExportedProgram, tensors: Mapping[str, Any]) -> None:
    """Loading gives a range to a size such as 2*n, and the exporter trips on it."""
    for ranges in (program.range_constraints, *(each.fake_mode.shape_env.var_to_range for each in tensors.values())):
        for size in [size for size in ranges if not size.is_Symbol]:
            del ranges[size]


def _stand_in_for_containers(file: File) -> None:
    """Register a dictionary in place of each output class of a library that is not here, such as transformers'."""
    with zipfile.ZipFile(file.path) as archive:
        described = [
            archive.read(name) for name in archive.namelist() if re.search(r"(models/.*|program)\.json$", name)
        ]
    for name in {match.decode() for content in described for match in _CONTAINER_TYPE.findall(content)}:
        if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            container = type(name, (OrderedDict,), {})
            pytree.register_pytree_node(
                container,
                lambda fields: (list(fields.values()), list(fields)),
                lambda values, names, container=container: container(zip(_field_names(names), values, strict=True)),  # type: ignore[misc]
                serialized_type_name=name,
            )


def _field_names(context: Any) -> Any:
    """A container's field names. A dataclass lists those that it has, and then those that are None."""
    return context[0] if context and isinstance(context[0], list) else context


def _specs(tensors: dict[str, Any], offsets: Mapping[str, str]) -> list[TensorSpec]:
    """The inputs' specs. PyTorch numbers its symbols, so each is named after the first place where it occurs."""
    # Where offsets divide an input into examples, they count the batch and that input does not.
    counts = [size for name in offsets for size in tensors[name].shape if not isinstance(size, int)]
    symbols = {str(size): BATCH for size in counts[:1]}

    def dimension(name: str, axis: int, size: Any) -> Dimension:
        if isinstance(size, int):
            return size
        is_first = axis == 0 and BATCH not in symbols.values() and name not in offsets.values()
        return symbols.setdefault(str(size), BATCH if is_first else f"{name}_dim{axis}")

    return [
        TensorSpec(
            name=name,
            dtype=dtype_name(tensor.dtype),
            shape=[dimension(name, *entry) for entry in enumerate(tensor.shape)],
        )
        for name, tensor in tensors.items()
    ]
