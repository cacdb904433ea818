"""Group files into TensorFlow checkpoints, and choose among them."""

import re
from collections import defaultdict
from pathlib import PurePosixPath, PureWindowsPath

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.report import Findings
from modelkiln.conversion.core.names import unknown_name
from modelkiln.conversion.recognise.found import Checkpoint, File, Kind, natural_order

_V2_PART = re.compile(r"(?P<prefix>.*)(?P<ending>\.index|\.data-\d+-of-\d+)", re.IGNORECASE | re.DOTALL)
_V1_PART = re.compile(r"(?P<prefix>.*?)(?P<ending>(-\d{5}-of-\d{5})?)", re.DOTALL)
_LATEST = re.compile(r'^\W*model_checkpoint_path:\s*"(.*)"', re.MULTILINE)
_ALL_PARTS = "A checkpoint is the .index file and every .data file with the same prefix. Upload them all."


def find_checkpoints(files: list[File]) -> list[Checkpoint]:
    parts: dict[str, dict[str, File]] = defaultdict(dict)
    for file in files:
        match = _V2_PART.fullmatch(file.name) or (file.kind is Kind.CHECKPOINT_TABLE and _V1_PART.fullmatch(file.name))
        if match:
            parts[match["prefix"]][match["ending"].lower()] = file
    return [Checkpoint(prefix, parts[prefix]) for prefix in sorted(parts, key=natural_order)]


def choose_checkpoint(
    checkpoints: list[Checkpoint], files: list[File], asked: str | None, findings: Findings
) -> Checkpoint:
    if asked:
        return require_whole(_named(checkpoints, asked))
    whole = [checkpoint for checkpoint in checkpoints if not _missing(checkpoint)]
    if len(checkpoints) == 1 or not whole:
        return require_whole(checkpoints[-1])
    latest = _latest_by_state_file(files)
    pointed = [checkpoint for checkpoint in whole if PurePosixPath(checkpoint.prefix).name in latest]
    contenders = pointed or whole
    if len({re.sub(r"[0-9]+", "", checkpoint.prefix) for checkpoint in contenders}) > 1:
        prefixes = [checkpoint.prefix for checkpoint in contenders]
        raise ModelkilnError(
            "needs_options",
            f"The upload holds checkpoints that are not steps of one run: {listed(prefixes)}.",
            "Name one with the `checkpoint` option.",
            suggested_options=[{"checkpoint": prefix} for prefix in prefixes],
        )
    chosen = contenders[-1]
    why = "the `checkpoint` file names it" if pointed else "it has the highest step of those that are complete"
    summary = f"Took {chosen.prefix} of {len(checkpoints)} checkpoints: {why}. `checkpoint` chooses another."
    findings.record(
        Edit.inferred("checkpoint_choice", summary, f"{why.capitalize()}.", [each.prefix for each in checkpoints])
    )
    return chosen


def _named(checkpoints: list[Checkpoint], asked: str) -> Checkpoint:
    stem = re.sub(r"\.(meta|index|data-\d+-of-\d+)$", "", asked.replace("\\", "/"))
    exact = [checkpoint for checkpoint in checkpoints if f"/{checkpoint.prefix}".endswith(f"/{stem}")]
    by_name = [entry for entry in checkpoints if PurePosixPath(entry.prefix).name == PurePosixPath(stem).name]
    if len(exact or by_name) != 1:
        raise unknown_name(asked, [checkpoint.prefix for checkpoint in checkpoints], "single checkpoint")
    return (exact or by_name)[0]


def _latest_by_state_file(files: list[File]) -> set[str]:
    """The base names that `checkpoint` files call the latest. Their paths are those of the training machine."""
    states = [file for file in files if PurePosixPath(file.name).stem.lower() == "checkpoint"]
    texts = [file.path.read_text(errors="replace") for file in states if file.path.stat().st_size < 2**20]
    return {PureWindowsPath(path).name for text in texts for path in _LATEST.findall(text)}


def _missing(checkpoint: Checkpoint) -> list[str]:
    endings = set(checkpoint.parts)
    shards = [match for ending in endings if (match := re.fullmatch(r"(.*-)\d+-of-(\d{1,5})", ending))]
    expected = {f"{shard[1]}{number:05d}-of-{shard[2]}" for shard in shards for number in range(int(shard[2]))}
    if any(ending.startswith(".") for ending in endings):
        expected |= {".index"} if shards else {".index", ".data-00000-of-00001"}
    return [checkpoint.prefix + ending for ending in sorted(expected - endings)]


def require_whole(checkpoint: Checkpoint) -> Checkpoint:
    if missing := _missing(checkpoint):
        raise ModelkilnError("missing_files", f"The checkpoint lacks {listed(missing)}.", _ALL_PARTS, missing=missing)
    index = checkpoint.parts.get(".index")
    if index and index.kind not in (Kind.CHECKPOINT_TABLE, Kind.LFS_POINTER):
        raise index.damaged()
    return checkpoint
