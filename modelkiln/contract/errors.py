"""Error codes, the failure that users are shown, and helpers for writing its message."""

import difflib
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, Field

ErrorCode = Literal[
    "unrecognized_model",
    "corrupt_model",
    "missing_files",
    "needs_options",
    "invalid_options",
    "unsupported_op",
    "unsafe_model",
    "validation_failed",
    "tensorrt_unavailable",
    "engine_build_failed",
    "limit_exceeded",
    "internal_error",
    "invalid_request",
    "unauthorized",
    "not_found",
    "conflict",
    "busy",
]

LONGEST_TEXT = 4000  # Characters of a message, or of any other text in a report.
_LONGEST_NAME = 300

REPORT_IT = "This is a fault in Modelkiln, not in your request. Report it, with the job's job.log if there is one."
ALLOW_CODE = "A service runs code only if its workers have MODELKILN_ALLOW_CODE=true and a complete sandbox."


class Failure(BaseModel):
    """An error as users see it: a code, what went wrong, and a hint on what to do about it."""

    code: ErrorCode
    message: str
    hint: str
    details: dict[str, Any] = Field(default_factory=dict)

    @property
    def is_machine_fault(self) -> bool:
        return self.code == "tensorrt_unavailable" and self.details.get("machine_fault") is True


class ModelkilnError(Exception):
    """The base of Modelkiln's exceptions. Its `failure` is what the user is shown."""

    def __init__(self, code: ErrorCode, message: str, hint: str, **details: Any) -> None:
        message, hint = shortened(message), shortened(hint)
        super().__init__(message)
        self.failure = Failure(code=code, message=message, hint=hint, details=details)


def out_of_memory(message: str) -> Failure:
    hint = "Send small `samples`, or ask for smaller sizes with `inputs`; or raise MODELKILN_JOB_MEMORY_BYTES."
    return Failure(code="limit_exceeded", message=message, hint=hint)


def machine_fault(message: str) -> ModelkilnError:
    """A failure of the machine that builds an engine, which says nothing about the model."""
    hint = (
        "The machine is at fault, not the model. Run `modelkiln doctor` on it, then rerun the job. If the GPU is "
        "short of memory, ask for smaller `tensorrt.profiles` or a larger `tensorrt.gpu`. "
        "The validated ONNX model is among the job's artifacts."
    )
    return ModelkilnError("tensorrt_unavailable", message, hint, machine_fault=True)


def nearest(wanted: str, known: Iterable[str], count: int = 3) -> list[str]:
    """The known names that a mistyped one most likely stands for, best first."""
    by_their_ends = {name[-_LONGEST_NAME:]: name for name in known}  # Matching takes quadratic time.
    matches = difflib.get_close_matches(wanted[-_LONGEST_NAME:], list(by_their_ends), n=count, cutoff=0)
    return [by_their_ends[each] for each in matches]


def shortened(text: str, limit: int = LONGEST_TEXT) -> str:
    """Text that can be encoded, without its middle if it is too long. A sentence often ends in what matters."""
    text = text if len(text) <= limit else f"{text[: limit * 3 // 4]}…{text[1 - limit // 4 :]}"
    return text.encode(errors="backslashreplace").decode()


def listed(names: Iterable[str], limit: int = 8) -> str:
    """Names joined with commas for a message, and cut short so that it stays readable."""
    every = list(names)
    rest = f" and {len(every) - limit} more" if len(every) > limit else ""
    return ", ".join(shortened(name, _LONGEST_NAME) for name in every[:limit]) + rest


def gist(error: BaseException, limit: int = 400) -> str:
    """A library's exception as one line; the whole of it belongs in the log."""
    text = " ".join(str(getattr(error, "message", None) or error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[:limit]}…"
