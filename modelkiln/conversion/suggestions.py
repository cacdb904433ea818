"""Try the options that a failure suggests, so that only those which work are offered."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from modelkiln.contract.errors import Failure
from modelkiln.contract.options import Options

_SUGGESTED, _UNTRIED = "suggested_options", "untried_options"

_log = logging.getLogger(__name__)

Attempt = Callable[[Options], Failure | None]


def try_suggestions(failure: Failure, given: Options, attempt: Attempt, seconds: float) -> Iterator[dict[str, Any]]:
    """A failure's details as they stand before each attempt and after the last. No attempt begins after `seconds`.

    A suggestion replaces the job's options when it is sent, so each is joined with those that were `given`. One that
    only leads to the next question, as a model does to its signatures, gives way to the answers to that.
    """
    details, deadline, seen = failure.details, time.monotonic() + seconds, [given.of_the_artifacts()]
    pending: deque[dict[str, Any]] = deque()
    working: list[dict[str, Any]] = []

    def add(error: Failure, base: dict[str, Any]) -> None:
        for options in (base | change for change in error.details.get(_SUGGESTED, ())):
            if options not in seen:
                seen.append(options)
                pending.append(options)

    def as_they_stand() -> dict[str, Any]:
        return details | {_SUGGESTED: list(working)} | ({_UNTRIED: list(pending)} if pending else {})

    add(failure, seen[0])
    while pending and time.monotonic() < deadline:
        yield as_they_stand()
        options = pending.popleft()
        _log.info("Trying whether these options work: %s", options)
        if error := attempt(Options.model_validate(options)):
            _log.info("They do not: %s", error.message)
            add(error, options)
        else:
            working.append(options)
    yield as_they_stand()


def has_suggestions(failure: Failure) -> bool:
    return bool(failure.details.get(_SUGGESTED))
