"""What a job is called in a list, and the text that it is found by."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from modelkiln.contract.errors import listed, shortened

_LONGEST_TITLE = 120
_SEARCHED_CHARACTERS = 2000  # Of an upload's file names.
# What frameworks and people call any model's files and folders.
_SAYS_NOTHING = re.compile(
    r"(\d+|(saved|frozen|best|final|tf|pytorch|keras|my|exported)?[_-]?(inference[_-])?"
    r"(models?|graph|weights|checkpoints?|ckpt|variables|assets|exports?|outputs?|upload|archive|inference|onnx)"
    r"([_-]\d+)?|config|modules|fingerprint|keras_metadata)(\..*)?",
    re.IGNORECASE,
)


def title_of(files: Sequence[str], labels: Mapping[str, str], findings: Mapping[str, Any] | None) -> str:
    """The label `name`; else the first name on the way to the model's file that says something; else what it is."""
    main = (findings or {}).get("main_file")
    shared = {PurePosixPath(name).parts[0] for name in files}
    paths = [*(files[:1] if len(files) == 1 else shared if len(shared) == 1 else ()), *filter(None, [main])]
    others = f" and {len(files) - 1} more" * (len(files) > 1)
    title = labels.get("name") or _telling_part(paths) or _description(findings) or f"{listed(files[:1])}{others}"
    return shortened(title, _LONGEST_TITLE)


def search_text(files: Sequence[str], labels: Mapping[str, str]) -> str:
    pairs = (f"{key}={value}" for key, value in labels.items())
    return "\n".join([*pairs, "\n".join(files)[:_SEARCHED_CHARACTERS]]).casefold()


def further_search_text(findings: Mapping[str, Any] | None) -> str:
    """What only reading the model shows: the name of its file inside an archive, and what it is."""
    parts = ((findings or {}).get("main_file"), _description(findings))
    return "".join(f"\n{part}" for part in parts if part).replace("\0", "").casefold()


def _telling_part(paths: Iterable[str]) -> str | None:
    return next(
        (part for path in paths for part in PurePosixPath(path).parts if not _SAYS_NOTHING.fullmatch(part)), None
    )


def _description(findings: Mapping[str, Any] | None) -> str | None:
    """The model's architecture, or else its file with the names of its inputs and outputs."""
    if not findings or not findings.get("inputs"):
        return None
    heads = [edit["places"] for edit in findings.get("edits", ()) if edit["kind"] == "head" and edit["places"]]
    if heads and findings.get("library") in ("transformers", "timm"):
        return str(heads[0][0])
    inputs, outputs = (listed((spec["name"] for spec in findings[side]), limit=2) for side in ("inputs", "outputs"))
    return f"{PurePosixPath(findings.get('main_file') or findings['format']).name}: {inputs} → {outputs}"
