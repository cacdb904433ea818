"""The failures of running and of exporting a model, from which a conversion may recover."""

from modelkiln.contract.errors import ModelkilnError


class RunError(Exception):
    """A model refused these inputs, or failed on them."""


class RunTimeout(RunError):
    """A run took longer than a trial may."""


class RunOutOfMemory(RunError, MemoryError):
    """A run needed more memory than the job has. That says nothing about whether the model is right."""


class ExportError(ModelkilnError):
    """An export or a pass failed. Another attempt, with fewer optional steps, may not."""
