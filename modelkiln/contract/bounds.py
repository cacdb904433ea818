"""Cut a step's outcome to a size that can be stored and shown, whatever names and however many the upload has."""

import json
from typing import Any

from modelkiln.contract.errors import LONGEST_TEXT, shortened
from modelkiln.contract.steps import Outcome

MOST_ENTRIES = 1000
_SENTENCES = {"decisions", "warnings", "explained", "edge_differences", "reference_changes", "notes"}
# Programs and later steps depend on every entry of these, and limits elsewhere bound them.
_WHOLE = {"inputs", "outputs", "state", "class_labels", "sources", "profiles", "trials", "trtexec", "output_steps"}


def bounded(outcome: Outcome) -> Outcome:
    return Outcome.model_validate(_bounded(outcome.model_dump(), "", is_a_detail=False))


def _bounded(value: Any, key: str, *, is_a_detail: bool) -> Any:
    if key in _WHOLE and not is_a_detail:
        return value
    if key == "suggested_options":  # Each must work as it is, so one that is too long is left out and not cut.
        return [each for each in value if len(json.dumps(each)) <= 4 * LONGEST_TEXT][:MOST_ENTRIES]
    if isinstance(value, str):
        return shortened(value)
    if isinstance(value, dict):
        return {
            shortened(str(name)): _bounded(inner, name, is_a_detail=is_a_detail or key == "details")
            for name, inner in list(value.items())[:MOST_ENTRIES]
        }
    if isinstance(value, list | tuple):
        kept = [_bounded(inner, "", is_a_detail=is_a_detail) for inner in value[:MOST_ENTRIES]]
        is_cut = key in _SENTENCES and len(value) > MOST_ENTRIES
        return [*kept[:-1], f"{len(value) - MOST_ENTRIES + 1:,} more are left out."] if is_cut else kept
    return value
