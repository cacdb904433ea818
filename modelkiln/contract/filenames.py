"""The one rule for file names that come from outside, in an upload or in an archive."""

from pathlib import PurePosixPath, PureWindowsPath

from modelkiln.contract.errors import ModelkilnError

_MAX_PART_BYTES = 255
_MAX_NAME_BYTES = 1024
_MAX_PARTS = 100


def relative_path(name: str) -> PurePosixPath:
    """Where a file goes inside its folder. Subfolders are kept; a drive or leading slash is dropped."""
    path = PureWindowsPath(name)  # Splits at both kinds of slash.
    parts = path.parts[1:] if path.anchor else path.parts
    sizes = [len(part.encode(errors="replace")) for part in parts]
    is_too_long = max(sizes, default=0) > _MAX_PART_BYTES or sum(sizes) > _MAX_NAME_BYTES or len(parts) > _MAX_PARTS
    if not parts or ".." in parts or "\0" in name or is_too_long:
        raise ModelkilnError(
            "invalid_request",
            f"{name[:200]!r} cannot be used as a file name.",
            f"Give each file a name without '..', of at most {_MAX_PARTS} parts, {_MAX_PART_BYTES} bytes a part and "
            f"{_MAX_NAME_BYTES:,} in all.",
            is_too_long=is_too_long,
        )
    # A tar file's names may be in any encoding, and Python gives the bytes that are not UTF-8 as surrogates.
    return PurePosixPath(*(part.encode(errors="replace").decode() for part in parts))
