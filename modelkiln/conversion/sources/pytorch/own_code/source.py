"""Load a PyTorch model with its author's code, unless that code draws values which no file holds."""

import logging
import pickle
import random
from dataclasses import replace

import numpy as np
import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.report import Findings
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.recognise.found import File, FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.pytorch.eager.model import are_the_same
from modelkiln.conversion.sources.pytorch.eager.source import eager_source
from modelkiln.conversion.sources.pytorch.own_code.arguments import find_arguments
from modelkiln.conversion.sources.pytorch.own_code.building import ModuleMaker
from modelkiln.conversion.sources.uploaded_code import UploadedCode

_log = logging.getLogger(__name__)


def load(found: FoundModel, context: Context) -> Source:
    code, file, findings = UploadedCode(found, context), found.main, context.findings
    before = _generator_states()
    maker = ModuleMaker(code, file)
    draws_on_import = _generator_states() != before
    arguments = find_arguments(maker.make(findings), context)
    findings.inputs, example, model = arguments.inputs, arguments.examples[0], arguments.model
    results = model.run(example)
    source = eager_source(model, Signature(arguments.inputs, []), arguments.examples, results, context)

    def differs(again: torch.nn.Module | None) -> bool:
        if again is None or again is model.module:
            return False
        return not are_the_same(results, replace(model, module=again).run(example))

    if not are_the_same(results, model.run(example)):  # Validation says that it is random.
        return source
    if differs(maker.make(Findings())):
        raise _made_up_values(f"the model is built and given {file.name}", ", or upload what torch.save(model) writes")
    # A second import may register or patch things twice, so only code that has drawn numbers gets one.
    if draws_on_import and differs(_after_another_import(code, file, findings)):
        raise _made_up_values("the model's code is imported", " in the module, and save it again")
    return source


def _generator_states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def _after_another_import(code: UploadedCode, file: File, findings: Findings) -> torch.nn.Module | None:
    try:
        with code.imported_afresh():
            return ModuleMaker(code, file).make(Findings())
    except MemoryError:
        raise
    except Exception as error:  # The author's code raises whatever it trips over.
        _log.exception("The code cannot be imported again")
        summary = (
            "The code draws random numbers as it is imported. If the model uses them, they differ from training's."
        )
        findings.record(Edit.assumed("code", summary, f"A second import, to compare with, fails: {gist(error, 200)}"))
        return None


def _made_up_values(when: str, cure: str) -> ModelkilnError:
    """A tensor that is drawn at random and is no parameter or buffer is not saved, so the trained model is lost."""
    message = f"Each time that {when}, it computes something else."
    hint = f"It draws random values that no state_dict holds. Keep them with register_buffer(){cure}."
    return ModelkilnError("missing_files", message, hint)
