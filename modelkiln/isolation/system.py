"""Refuse work that needs Linux, on a system that can only be a client."""

import platform

from modelkiln.contract.errors import ModelkilnError


def require_linux(work: str) -> None:
    """Raise on any other system. `work` begins the sentence, as in "Converting on this machine"."""
    if platform.system() != "Linux":
        hint = "Use a service that runs on Linux, with `--server URL` or `modelkiln.Client`; or use WSL or a container."
        raise ModelkilnError("invalid_request", f"{work} needs Linux, for the sandbox that each model runs in.", hint)
