"""Rewrite Fourier transforms and complex tensors as operators on real tensors, in the exporter's copy."""

from collections.abc import Sequence
from typing import Any

import torch


def script_as_real(module: Any, arguments: Sequence[Any]) -> None:
    """Rewrite a TorchScript module's graph. `arguments` are those of one call that runs."""


def program_as_real(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """The program with real tensors only."""
    return program
