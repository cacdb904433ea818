"""The original for a Paddle upload: the program in Paddle Inference, with its optimisations off."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from paddle import inference

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.original import InputFacts, Original
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.recognise.found import FoundModel


class PaddleOriginal(Original):
    """A runner for a Paddle predictor."""

    input_facts = InputFacts(checks_ids=False)  # An embedding with a padding row does not.

    def __init__(self, predictor: Any, signature: Signature, random_operators: Sequence[str]) -> None:
        self._predictor, self.signature, self.random_operators = predictor, signature, random_operators

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        try:
            for name, array in feed.items():
                self._predictor.get_input_handle(name).copy_from_cpu(np.asarray(array, order="C"))
            self._predictor.run()
        except (ValueError, RuntimeError, OSError, IndexError) as error:
            raise RunError(_explained(error)) from error
        return {name: np.array(self._predictor.get_output_handle(name).copy_to_cpu()) for name in names}


def open_predictor(found: FoundModel, program: Path, weights: Path) -> Any:
    config = inference.Config(str(program), str(weights) if found.weights else "")
    config.disable_gpu()
    config.disable_glog_info()
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    try:
        return inference.create_predictor(config)
    except (ValueError, RuntimeError, OSError, MemoryError) as error:
        message = f"Paddle cannot load {listed(file.name for file in found.files)}: {_explained(error)}"
        hint = "Check that the program and its weights are complete and belong together, or save them again."
        raise ModelkilnError("corrupt_model", message, hint) from error


def _explained(error: Exception) -> str:
    return gist(Exception(str(error).rpartition("Error Message Summary:")[2].replace("-" * 22, "")))
