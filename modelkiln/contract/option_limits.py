"""The limits on a request's options. They are checked before anything else reads the options, in one pass."""

import math
from typing import Any

from modelkiln.contract.errors import ModelkilnError

MOST_LEVELS = 16
MOST_VALUES = 10_000
MOST_CHARACTERS = 2**16
_DATA = (("constants",), ("triton", "labels"))  # These may have as many values as the options' size allows.
_SURROGATES = range(0xD800, 0xE000)


def check_limits(options: Any) -> None:
    """Raise for JSON that would be slow to validate, or that could be stored and then not be read."""
    waiting, count = [(options, tuple[str, ...](), 1)], 0
    while waiting:
        value, place, level = waiting.pop()
        is_data = any(place[: len(prefix)] == prefix for prefix in _DATA)
        count += 0 if is_data else 1 + (value.count(",") if isinstance(value, str) else 0)
        if count > MOST_VALUES:
            raise _refusal(place, f"brings the options past {MOST_VALUES:,} values")
        if isinstance(value, str) and len(value) > MOST_CHARACTERS:
            raise _refusal(place, f"has a string of more than {MOST_CHARACTERS:,} characters")
        if isinstance(value, str) and not value.isascii() and any(ord(each) in _SURROGATES for each in value):
            raise _refusal(place, "has half of a surrogate pair, which is not a character")
        if isinstance(value, float) and not math.isfinite(value):
            raise _refusal(place, "has a number that is not finite, which JSON cannot hold")
        if isinstance(value, dict | list) and level > MOST_LEVELS:
            raise _refusal(place, f"is nested more than {MOST_LEVELS} levels deep")
        if isinstance(value, dict):
            waiting += [(key, place, level + 1) for key in value]
            waiting += [(inner, (*place, key)[:2], level + 1) for key, inner in value.items()]
        elif isinstance(value, list):
            # A constant may be a long list of numbers, and the plain ones need no closer look.
            waiting += [(inner, place, level + 1) for inner in value if not (is_data and type(inner) is int)]


def _refusal(place: tuple[str, ...], fault: str) -> ModelkilnError:
    where = ".".join(["options", *(ascii(key[:64])[1:-1] for key in place)])
    return ModelkilnError("invalid_options", f"{where} {fault}.", "Correct the options, or leave them out.")
