"""Match the tensor names that a user typed to the model's own."""

from collections.abc import Collection

from modelkiln.contract.errors import ModelkilnError, listed, nearest


def match_name(typed: str, known: Collection[str], what: str) -> str:
    """The known name that `typed` means, with or without `:0`. `what` is for the error: "input", "layer", …"""
    for spelling in (typed, f"{typed}:0", typed.removesuffix(":0")):
        if spelling in known:
            return spelling
    raise unknown_name(typed, known, what)


def unknown_name(typed: str, known: Collection[str], what: str) -> ModelkilnError:
    closest = nearest(typed.removesuffix(":0"), known)
    hint = f"The nearest: {listed(closest)}." if closest else f"The model has no {what} at all; leave the option out."
    return ModelkilnError("invalid_options", f"The model has no {what} called {typed!r}.", hint, nearest=closest)
