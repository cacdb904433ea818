"""The caller's files of samples, by what they hold."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Literal, Self, TypeVar

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.steps import StepLimits, Workspace
from modelkiln.conversion.recognise.found import File, Kind, natural_order
from modelkiln.conversion.recognise.unpack import unpack

Medium = Literal["arrays", "pictures", "sounds", "tables", "text"]

MOST_EXAMPLES = 1024  # Calibration and its check use fewer.
MOST_TENSOR_BYTES = 2**30
_MOST_TEXT_BYTES = 2**26
_ENDINGS: dict[Medium, tuple[str, ...]] = {
    "arrays": (".npz", ".npy"),
    "pictures": (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jfif"),
    "sounds": (".wav",),
    "tables": (".csv", ".tsv"),
    "text": (".txt",),
}
_LEFT_BY_A_SYSTEM = (".ds_store", "thumbs.db", "desktop.ini")
WHAT_TO_SEND = (
    "Send pictures (such as .jpg and .png), .txt, .wav, .csv or .npz files, loose or in a zip or tar archive."
)

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class SampleFiles:
    """The files, with archives unpacked, in the order in which they were sent and then by name."""

    by_medium: dict[Medium, list[File]]
    others: list[File]

    @classmethod
    def of(cls, workspace: Workspace, limits: StepLimits) -> Self:
        files = unpack(workspace.samples, workspace.scratch / "samples", limits)
        by_medium, others = dict[Medium, list[File]](), list[File]()
        for file in sorted(files, key=lambda file: natural_order(file.name)):
            file = replace(file, name=file.name.partition("/")[2])  # Its number is no part of what the user calls it.
            if medium := _medium_of(file):
                by_medium.setdefault(medium, []).append(file)
            elif file.kind in (Kind.DAMAGED, Kind.SEVEN_ZIP, Kind.RAR):
                raise unreadable(file, file.fault.message if file.fault else f"it is {file.kind.value}")
            elif PurePosixPath(file.name).name.lower() not in _LEFT_BY_A_SYSTEM:
                others.append(file)
        if not by_medium:
            held = listed(file.name for file in others) or "no file"
            raise ModelkilnError(
                "invalid_options", f"The samples hold {held}, and nothing that can be read.", WHAT_TO_SEND
            )
        return cls(by_medium, others)

    @property
    def array_paths(self) -> list[Path]:
        return [file.path for file in self.by_medium.get("arrays", ())]


def _medium_of(file: File) -> Medium | None:
    ending = PurePosixPath(file.name).suffix.lower()
    by_name = next((medium for medium, endings in _ENDINGS.items() if ending in endings), None)
    if file.kind is Kind.OTHER and by_name != "pictures" and zipfile.is_zipfile(file.path):
        return "arrays"  # An .npz file may have any name, and every other zip has been unpacked.
    return by_name


def text_of(file: File) -> str:
    if file.path.stat().st_size > _MOST_TEXT_BYTES:
        message = f"{file.name} is larger than the {_MOST_TEXT_BYTES:,} bytes that a text file of samples may have."
        raise ModelkilnError("limit_exceeded", message, "Send only a few hundred of its lines.")
    try:
        return file.path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelkilnError("invalid_options", f"{file.name} is not UTF-8 text.", "Save it as UTF-8.") from error


def spread(items: Sequence[_Item], most: int) -> list[_Item]:
    """At most so many of the items, from all over their order, since that often follows their classes."""
    count = min(len(items), most)
    return [items[number * len(items) // count] for number in range(count)]


def share(taken: int, given: int, noun: str) -> str:
    """A count for a message, as in "64 pictures" or "1,024 of the 5,000 pictures"."""
    return f"{taken:,} {noun}{'s' * (taken != 1)}" if taken == given else f"{taken:,} of the {given:,} {noun}s"


def unreadable(file: File, why: str) -> ModelkilnError:
    causes = {Kind.EMPTY: "it is empty", Kind.LFS_POINTER: "it is a Git LFS pointer", Kind.WEB_PAGE: "it is a web page"}
    message = f"The sample {file.name} cannot be read: {causes.get(file.kind, why).rstrip('.')}."
    return ModelkilnError(
        "invalid_options", message, "Remove that file from the samples, or replace it with a readable one."
    )


def needs_preprocess(message: str, hint: str, *keys: str) -> ModelkilnError:
    """The question for what the upload does not say. It suggests no options, since any answer would seem to work."""
    return ModelkilnError("needs_options", message, hint, missing=[f"preprocess.{key}" for key in keys])
