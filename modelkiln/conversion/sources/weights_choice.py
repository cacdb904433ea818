"""Choose between the weights inside a model's file and those that were uploaded beside it."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import TypeVar

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.recognise.choice import named_file
from modelkiln.conversion.recognise.found import Checkpoint, File
from modelkiln.conversion.sources.interface import Context

Weights = TypeVar("Weights", bound=File | Checkpoint)


class Fit(Enum):
    """How a file's weights relate to those inside the model."""

    SAME = auto()
    OTHER = auto()  # They fit the model, and have other values.
    UNFIT = auto()


def choose_weights(
    model: File, beside: Sequence[Weights], fit_of: Callable[[Weights], Fit], context: Context
) -> Weights | None:
    """The file to take the weights from, or None for the model's own. Raises `needs_options` if that is open."""
    findings = context.findings
    if asked := context.options.weights:
        files: list[File | Checkpoint] = [model, *beside]
        chosen = named_file(asked, files, "single weights file")
        findings.record(Edit.asked("weights_choice", f"Took the weights from {chosen.name}.", "weights", [chosen.name]))
        other = next((each for each in beside if each is chosen), None)
        if other and fit_of(other) is Fit.UNFIT:
            message = f"{other.name} lacks some weights of {model.name}, or has them in the wrong shape."
            raise ModelkilnError("invalid_options", message, "Name weights that were saved from this model.")
        return other
    fits = {each.name: fit_of(each) for each in beside}
    if rivals := [name for name, fit in fits.items() if fit is Fit.OTHER]:
        raise ModelkilnError(
            "needs_options",
            f"{model.name} has weights of its own, and other weights for the same model are in {listed(rivals)}.",
            "Name the file with the weights that you want in the `weights` option.",
            suggested_options=[{"weights": name} for name in (*rivals, model.name)],
        )
    for name in (name for name, fit in fits.items() if fit is Fit.SAME):
        summary = f"{name} has the same weights as {model.name}."
        findings.record(Edit.checked("weights_choice", summary, "Every weight was compared.", [name]))
    return None
