"""Load a Paddle upload."""

import json
import re
from collections import Counter

from paddle.base import core

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.core.onnx_specs import input_specs, output_specs
from modelkiln.conversion.core.relaxed_shapes import RelaxedShapes
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.recognise.found import FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.paddle.exporter import REPLACE_IT, PaddleExporter
from modelkiln.conversion.sources.paddle.original import PaddleOriginal, open_predictor

_UNSAFE = {"py_func", "pylayer", "save", "save_combine", "load", "load_combine", "read_file", "run_program"}
_RANDOM = {
    *("bernoulli", "gaussian", "gaussian_random", "multinomial", "randint", "randperm", "uniform", "uniform_random"),
}


def load(found: FoundModel, context: Context) -> Source:
    content = found.main.path.read_bytes()
    is_json = content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    operators, has_weights = _describe(found, content, is_json)
    context.findings.operators = dict(operators.most_common())
    if unsafe := sorted(_UNSAFE & operators.keys()):
        message = f"{found.main.name} would run code or access files, through {listed(unsafe)}."
        raise ModelkilnError("unsafe_model", message, REPLACE_IT)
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
    predictor = open_predictor(found, program, weights)
    exporter = PaddleExporter(program, weights, list(predictor.get_output_names()), context.options)
    # The predictor does not tell its tensors' types and shapes, so they are read from the export.
    relaxed = RelaxedShapes(input_specs(exporter.model), context.options)
    signature = Signature(relaxed.inputs, output_specs(exporter.model), saved_shapes=relaxed.saved_shapes)
    return Source(PaddleOriginal(predictor, signature, sorted(_RANDOM & operators.keys())), exporter)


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
