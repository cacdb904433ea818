"""A PaddlePaddle inference model: a `.json` or `.pdmodel` program, with its `.pdiparams`."""

import json
import logging
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from paddle import inference
from paddle.base import core

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.options import DEFAULT_OPSET
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.onnx_specs import input_specs, output_specs
from modelkiln.conversion.core.relaxed_shapes import RelaxedShapes
from modelkiln.conversion.passes.opset import at_opset, opset_of
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.exported import WholeModelOnly, name_ends, refuse_leftovers
from modelkiln.conversion.sources.interface import Context, Effort, Export, RunError, Shapes, Source, Tensors, Traits

_REPLACE_IT = "Replace those operators in the model's code, and save it again."
_UNSAFE = {"py_func", "pylayer", "save", "save_combine", "load", "load_combine", "read_file", "run_program"}
_STRUCTURAL = {"combine", "conditional_block", "data", "feed", "fetch", "if", "select_input", "while", "yield"}
_RANDOM = {
    "bernoulli",
    "gaussian",
    "gaussian_random",
    "multinomial",
    "randint",
    "randperm",
    "uniform",
    "uniform_random",
}
# The `polygraphy` optimiser would install packages, and `onnxoptimizer` does less than ours.
_EXPORT = (
    "import sys, paddle2onnx; "
    "paddle2onnx.export(*sys.argv[1:4], int(sys.argv[4]), external_file=sys.argv[5], optimize_tool='None')"
)

_log = logging.getLogger(__name__)


def load(found: FoundModel, context: Context) -> Source:
    context.refuse_options("constants", "signature", "moving_averages")
    content = found.main.path.read_bytes()
    is_json = content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    operators, has_weights = _describe(found, content, is_json)
    context.findings.operators = dict(operators.most_common())
    if unsafe := sorted(_UNSAFE & operators.keys()):
        message = f"{found.main.name} would run code or touch files, through {listed(unsafe)}."
        raise ModelkilnError("unsafe_model", message, _REPLACE_IT)
    if has_weights and not found.weights:
        raise ModelkilnError(
            "missing_files", f"{found.main.name} is a Paddle program without its weights.", "Add its .pdiparams file."
        )
    # Paddle goes by the files' names.
    program, weights = (
        context.scratch / ("model.json" if is_json else "model.pdmodel"),
        context.scratch / "model.pdiparams",
    )
    program.write_bytes(content.removeprefix(b"\xef\xbb\xbf"))
    if found.weights:
        weights.symlink_to(found.weights.path.resolve())
    predictor = _predictor(found, program, weights)
    model = _exported(program, weights, context.options.opset or DEFAULT_OPSET, operators)
    return PaddleSource(predictor, model, sorted(_RANDOM & operators.keys()), context)


def _describe(found: FoundModel, content: bytes, is_json: bool) -> tuple[Counter[str], bool]:
    """How often each operator occurs, and whether the program has weights."""
    try:
        if is_json:
            kinds = re.findall(r'"#": "(p|\d+\.(?![ta]_)\w+)"', json.dumps(json.loads(content)))
            return Counter(kind.partition(".")[2].removesuffix("_") for kind in kinds if kind != "p"), "p" in kinds
        program = core.ProgramDesc(content)
    except (ValueError, RuntimeError, OSError) as error:
        raise found.main.damaged() from error
    blocks = [program.block(number) for number in range(program.num_blocks())]
    kinds = [block.op(number).type() for block in blocks for number in range(block.op_size())]
    stored = (variable.name() for block in blocks for variable in block.all_vars() if variable.persistable())
    return Counter(kinds), bool(set(stored) - {"feed", "fetch"})


def _predictor(found: FoundModel, program: Path, weights: Path) -> Any:
    config = inference.Config(str(program), str(weights) if found.weights else "")
    config.disable_gpu()
    config.disable_glog_info()
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    try:
        return inference.create_predictor(config)
    except (ValueError, RuntimeError, OSError, MemoryError) as error:
        message = f"Paddle cannot load {listed(file.name for file in found.files)}: {_explained(error)}"
        hint = "Check that the program and its weights are whole and belong together, or save them again."
        raise ModelkilnError("corrupt_model", message, hint) from error


def _exported(program: Path, weights: Path, opset: int, operators: Counter[str]) -> ir.Model:
    """paddle2onnx ends its process when it meets an operator that it lacks, so it gets one of its own."""
    path = onnx_files.new_path()
    arguments = map(str, (program, weights, path, opset, "weights"))
    result = subprocess.run(
        [sys.executable, "-P", "-c", _EXPORT, *arguments],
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
        raise _refusal(operators, result.stdout)
    model = onnx_files.load(path)
    refuse_leftovers(model, _REPLACE_IT)
    return model


def _refusal(operators: Counter[str], log: str) -> ModelkilnError:
    """Its log says that an operator is not supported, but not which."""
    from paddle2onnx import paddle2onnx_cpp2py_export as exporter

    known = {*exporter.get_all_supported_operators(), *exporter.get_all_supported_operators_pir(), *_STRUCTURAL}
    lacking = [kind for kind in operators if kind not in known and f"{kind}_" not in known]
    said = " ".join(re.findall(r"\[ERROR\](.*)", log)) or log[-300:]
    message = (
        f"paddle2onnx cannot convert {listed(lacking, limit=len(lacking))}."
        if lacking
        else f"paddle2onnx cannot convert this model: {gist(Exception(said))}"
    )
    return ModelkilnError("unsupported_op", message, _REPLACE_IT, operators={kind: [] for kind in lacking})


def _explained(error: Exception) -> str:
    return gist(Exception(str(error).rpartition("Error Message Summary:")[2].replace("-" * 22, "")))


class PaddleSource(WholeModelOnly):
    def __init__(self, predictor: Any, model: ir.Model, random: list[str], context: Context) -> None:
        self._predictor, self._model = predictor, model
        self._result_names = list(predictor.get_output_names())
        name_ends(model, [str(value.name) for value in model.graph.inputs], self._result_names)
        # paddle2onnx gives each free size a symbol of its own, even the batch.
        for value in (*model.graph.inputs, *model.graph.outputs):
            value.shape = value.shape and ir.Shape([size if isinstance(size, int) else None for size in value.shape])
        outputs = {str(value.name): value for value in model.graph.outputs}
        asked = dict.fromkeys(match_name(name, outputs, "output") for name in context.options.outputs)
        model.graph.outputs[:] = [outputs[name] for name in asked or outputs]
        relaxed = RelaxedShapes(input_specs(model), context.options)
        self.inputs, self.outputs = relaxed.inputs, output_specs(model)
        self.traits = Traits(random_operators=random, saved_shapes=relaxed.saved_shapes)

    def choose_opset(self, asked: int | None) -> int:
        self._model = at_opset(self._model, asked or max(DEFAULT_OPSET, opset_of(self._model)))
        return opset_of(self._model)

    def export(self, shapes: Shapes, opset: int, effort: Effort, exposed: Sequence[str] = ()) -> Export:
        return Export(self._model.clone())

    def run(self, feed: Tensors) -> Tensors:
        try:
            for name, array in feed.items():
                self._predictor.get_input_handle(name).copy_from_cpu(np.ascontiguousarray(array))
            self._predictor.run()
        except (ValueError, RuntimeError, OSError, IndexError) as error:
            raise RunError(_explained(error)) from error
        return {
            spec.name: np.array(self._predictor.get_output_handle(spec.name).copy_to_cpu()) for spec in self.outputs
        }
