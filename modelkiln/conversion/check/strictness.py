"""The option `validation.strict`, under which a doubt is a failure."""

from collections.abc import Sequence

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import ValidationOptions
from modelkiln.contract.report import Validation


def strict_failure(validation: Validation, doubts: Sequence[str], options: ValidationOptions) -> ModelkilnError | None:
    """The error for these warnings and assumptions, if the caller allows none. A `passed` then becomes `failed`."""
    if not (options.strict and doubts):
        return None
    reason = f"`validation.strict` allows no warnings, and there {'is one' if len(doubts) == 1 else 'are some'}. "
    reason += " ".join(doubts)
    if validation.verdict == "passed":
        validation.verdict, validation.reason = "failed", reason
    hint = "Follow the advice in each warning, or leave `validation.strict` out to accept the model with them."
    return ModelkilnError("validation_failed", reason, hint, doubts=list(doubts))
