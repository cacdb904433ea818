"""A `.pt2` archive from torch.export.save()."""

import re
import tempfile
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.report import Dimension, TensorSpec
from modelkiln.conversion.core.tensors import BATCH, Shapes
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.sources.pytorch.program import TRAINING_ARGUMENT, dtype_name

_CONTAINER_TYPE = re.compile(rb'\\"type\\": \\"((?!builtins\.|collections\.)[\w.]+)\\"')


class ExportedProgram:
    """A program from a file that `refuse_unsafe_export` has accepted."""

    opset = 18

    def __init__(self, file: File) -> None:
        _stand_in_for_containers(file)
        link = Path(tempfile.mkdtemp()) / "model.pt2"  # The loader goes by the name.
        link.symlink_to(file.path.resolve())
        try:
            self._program = torch.export.load(link)
        except Exception as error:  # It raises whatever it trips over.
            if "resolve" in str(error.__cause__ or error):
                message = f"{file.name} uses an operator from outside PyTorch: {gist(error.__cause__ or error, 200)}"
                hint = "Export it with torch.onnx.export where that library is installed, and upload the ONNX model."
                raise ModelkilnError("unsupported_op", message, hint) from error
            raise file.damaged(f"PyTorch {torch.__version__} cannot load it: {gist(error)}") from error
        # Guards are Python source, which running or exporting the program would execute.
        self._program._guards_code, self._program._example_inputs = [], None
        self.was_training = _switch_training_off(self._program.graph_module)
        calls = (node for node in self._program.graph.nodes if node.op == "call_function")
        self.operators = Counter(_operator(node) for node in calls)
        self._user_inputs = [
            spec.arg for spec in self._program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT
        ]
        examples = {node.name: node.meta.get("val") for node in self._program.graph.find_nodes(op="placeholder")}
        tensors = {arg.name: examples[arg.name] for arg in self._user_inputs if isinstance(arg, TensorArgument)}
        self.inputs = _specs(tensors)

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Interpret the graph with its state given as inputs, so that no source is generated from the upload."""
        program, given = self._program, iter(tensors)
        state = program.state_dict | program.constants

        def argument(spec: Any) -> Any:
            if spec.kind == InputKind.USER_INPUT:
                return next(given) if isinstance(spec.arg, TensorArgument) else spec.arg.value
            # A graph may write to its buffers, and each run has to start from the same ones.
            return state[spec.target].clone() if spec.kind == InputKind.BUFFER else state[spec.target]

        arguments = map(argument, program.graph_signature.input_specs)
        results = torch.fx.Interpreter(program.graph_module).run(*arguments, enable_io_processing=False)
        kinds = (spec.kind for spec in program.graph_signature.output_specs)
        own = [result for result, kind in zip(results, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]
        return pytree.tree_unflatten(own, program.call_spec.out_spec)

    def export(self, examples: Sequence[torch.Tensor], shapes: Shapes, opset: int) -> ir.Model:
        model, names = to_onnx(self._program, opset), {spec.name for spec in self.inputs}
        model.graph.inputs[:] = [value for value in model.graph.inputs if value.name in names]
        return model


def to_onnx(program: torch.export.ExportedProgram, opset: int) -> ir.Model:
    version = max(opset, ExportedProgram.opset)
    exported = torch.onnx.export(program, opset_version=version, dynamo=True, optimize=False, verbose=False)
    assert exported is not None
    model: ir.Model = exported.model
    ClearMetadataAndDocStringPass()(model)  # Stack traces, with the paths of the author's machine.
    return model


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


def _operator(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _switch_training_off(root: Any) -> bool:
    changed = False
    for module in (part for part in root.modules() if isinstance(part, torch.fx.GraphModule)):
        for node in module.graph.nodes:
            argument = TRAINING_ARGUMENT.get(_operator(node)) if node.op == "call_function" else None
            names = [entry.name for entry in node.target._schema.arguments] if argument else []
            given = dict(zip(names, node.args, strict=False))
            if argument and given.get(argument) is True and given.get("running_mean", True) is not None:
                node.update_arg(names.index(argument), False)
                changed = True
        module.recompile()
    return changed


def _specs(tensors: dict[str, Any]) -> list[TensorSpec]:
    """The inputs' specs. PyTorch numbers its symbols, so each is named after the first place where it occurs."""
    symbols: dict[str, str] = {}

    def dimension(name: str, axis: int, size: Any) -> Dimension:
        if isinstance(size, int):
            return size
        is_first = axis == 0 and BATCH not in symbols.values()
        return symbols.setdefault(str(size), BATCH if is_first else f"{name}_dim{axis}")

    return [
        TensorSpec(
            name=name,
            dtype=dtype_name(tensor.dtype),
            shape=[dimension(name, *entry) for entry in enumerate(tensor.shape)],
        )
        for name, tensor in tensors.items()
    ]
