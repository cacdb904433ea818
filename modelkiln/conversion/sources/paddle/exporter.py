"""Export a Paddle program with paddle2onnx."""

import logging
import re
import subprocess
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.options import DEFAULT_OPSET, Options
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.tensors import Shapes
from modelkiln.conversion.passes import ChangeOpsetPass, RenameIoPass
from modelkiln.conversion.passes.opset import opset_of
from modelkiln.conversion.sources.interface import Export, Exporter
from modelkiln.conversion.sources.leftovers import refuse_leftovers
from modelkiln.conversion.sources.paddle import export_script
from modelkiln.conversion.sources.paddle.adaptive_pooling import AdaptivePoolingPass
from modelkiln.conversion.sources.paddle.repairs import REPAIRS

REPLACE_IT = "Replace those operators in the model's code, and save it again."
_REFUSED = re.compile(r"\[ERROR\].*\[OP: ([\w.]+)\](.*)")

_log = logging.getLogger(__name__)


class PaddleExporter(Exporter):
    """An exporter that runs paddle2onnx once, on the files, and hands out copies of the result."""

    fusions = tuple(REPAIRS)

    def __init__(self, program: Path, weights: Path, results: list[str], options: Options) -> None:
        model = self.model = _exported(program, weights, options.opset or DEFAULT_OPSET)
        RenameIoPass([str(value.name) for value in model.graph.inputs], results)(model)
        # paddle2onnx gives each free size a symbol of its own, even the batch.
        for value in (*model.graph.inputs, *model.graph.outputs):
            value.shape = value.shape and ir.Shape([size if isinstance(size, int) else None for size in value.shape])
        outputs = {str(value.name): value for value in model.graph.outputs}
        asked = dict.fromkeys(match_name(name, outputs, "output") for name in options.outputs)
        model.graph.outputs[:] = [outputs[name] for name in asked or outputs]

    def choose_opset(self, asked: int | None) -> int:
        self.model = ChangeOpsetPass(asked or max(DEFAULT_OPSET, opset_of(self.model)))(self.model).model
        return opset_of(self.model)

    def export(self, shapes: Shapes, opset: int, steps: Collection[str], exposed: Sequence[str] = ()) -> Export:
        model = self.model.clone()
        ShapeInferencePass(check_type=False, strict_mode=False)(model)  # The repairs need the types.
        for repair in (make() for name, make in REPAIRS.items() if name in steps):
            repair(model)
        return Export(model)


def _exported(program: Path, weights: Path, opset: int) -> ir.Model:
    """Run paddle2onnx in a process of its own, since it ends its process on an operator that it lacks."""
    path = onnx_files.new_path()
    arguments = map(str, (program, weights, path, opset))
    result = subprocess.run(
        [sys.executable, "-P", export_script.__file__, *arguments],
        cwd=path.parent,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    _log.info("paddle2onnx says:\n%s", result.stdout)
    if result.returncode or not path.exists() or not path.stat().st_size:
        raise _refusal(result.stdout)
    model = onnx_files.load(path)
    refuse_leftovers(model, REPLACE_IT)
    AdaptivePoolingPass(opset_of(model))(model)
    return model


def _refusal(log: str) -> ModelkilnError:
    """The error for a failed export. paddle2onnx names the operators that it refuses, but none that it lacks."""
    lacking = re.findall(f"{export_script.LACKING}(.*)", log) if "unsupported operators" in log else []
    faults = {kind.rpartition(".")[2]: why.strip(" .") for kind, why in _REFUSED.findall(log)}
    faults |= dict.fromkeys(lacking, "")
    told = listed((f"{kind} ({why})" if why else kind for kind, why in faults.items()), limit=len(faults))
    said = " ".join(re.findall(r"\[ERROR\](.*)", log)) or log[-300:]
    message = (
        f"paddle2onnx cannot convert {told}."
        if told
        else f"paddle2onnx cannot convert this model: {gist(Exception(said))}"
    )
    return ModelkilnError("unsupported_op", message, REPLACE_IT, operators={kind: [] for kind in faults})
