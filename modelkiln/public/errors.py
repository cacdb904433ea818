"""The exceptions for a failed conversion and an unusable service. A refused request raises `ModelkilnError`."""

from modelkiln.contract.errors import Failure, ModelkilnError
from modelkiln.contract.report import Report


class ConversionFailed(ModelkilnError):
    """Raised when a model could not be converted, or the result was not right."""

    def __init__(self, failure: Failure, report: Report | None = None) -> None:
        super().__init__(failure.code, failure.message, failure.hint)
        self.failure, self.report = failure, report


class ServiceUnreachable(ModelkilnError):
    """Raised when the service gave no usable answer, even when asked again. That says nothing about the model."""

    def __init__(self, message: str) -> None:
        super().__init__("busy", message, "Check the address, and that the service is running.")
