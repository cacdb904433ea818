"""tf2onnx's flags, so that a script can change its command and keep the rest."""

import glob
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

# Each has whether it takes a value, and why it is not needed.
_ACCEPTED = {
    "--large_model": (False, "a model larger than 2 GB gets a .data file automatically"),
    "--fold_const": (False, "constants are always folded"),
    "--use_default": (True, "a placeholder keeps its default unless `--inputs` names it"),
    **dict.fromkeys(("--verbose", "-v", "-vv", "--debug"), (False, "job.log always has the detailed output")),
}
_REFUSED = {
    "--concrete_function": "Name the function with --signature_def.",
    "--continue_on_error": "Leave it out: a conversion always stops at an error.",
    "--dequantize": "Convert the float model that the TFLite file was made from.",
    "--ignore_default": "Name the placeholder in --inputs.",
    "--output_frozen_graph": "Give --output a folder, and the frozen graph is written there as frozen.pb.",
    "--use-graph-names": "Choose the names with --rename-inputs and --rename-outputs.",
    **dict.fromkeys(
        ("--custom-ops", "--extra_opset", "--load_op_libraries"),
        "Custom operators cannot be checked. Cut them off with --inputs or --outputs.",
    ),
}


class Tf2onnxCommand(TyperCommand):
    """A command that drops tf2onnx's needless flags and refuses its unsupported ones, saying why."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ours, given = [], iter(args)
        for word in given:
            flag, has_value, _ = word.partition("=")
            if flag in _REFUSED:
                raise typer.BadParameter(f"{flag} is not supported. {_REFUSED[flag]}", ctx)
            if flag not in _ACCEPTED:
                ours.append(word)
                continue
            takes_a_value, why = _ACCEPTED[flag]
            print(f"{flag} is not needed: {why}.", file=sys.stderr)
            if takes_a_value and not has_value:
                next(given, None)
        return super().parse_args(ctx, ours)


@dataclass(frozen=True)
class Tf2onnxFlags:
    """The model's paths that were given through tf2onnx's flags."""

    source: Path | None
    checkpoint: Path | None
    tfjs: Path | None

    def paths(self) -> list[Path]:
        """The files and folders that the flags name.

        A checkpoint is named by its .meta file or its prefix, and its other files lie beside that.
        """
        paths = [*filter(None, [self.source, self.tfjs]), *(_shards_of(self.tfjs) if self.tfjs else ())]
        if self.checkpoint is None or self.checkpoint.is_dir():
            return [*paths, *filter(None, [self.checkpoint])]
        prefix = self.checkpoint.with_name(self.checkpoint.name.removesuffix(".meta"))
        parts = sorted(
            path for path in (prefix, *prefix.parent.glob(f"{glob.escape(prefix.name)}.*")) if path.is_file()
        )
        if all(
            path.suffix == ".meta" for path in parts
        ):  # As for tf2onnx, the `checkpoint` file then names the weights.
            parts += [path for pattern in ("checkpoint", "*.index", "*.data-*") for path in prefix.parent.glob(pattern)]
        return [*paths, *(parts or [self.checkpoint])]


def _shards_of(model: Path) -> list[Path]:
    """The weight files that a TensorFlow.js model names, but for any outside its folder."""
    try:
        named = [Path(path) for group in json.loads(model.read_bytes())["weightsManifest"] for path in group["paths"]]
        inside = [model.parent / path for path in named if not path.is_absolute() and ".." not in path.parts]
        return [path for path in inside if path.is_file()]
    except (OSError, ValueError, KeyError, TypeError):  # The conversion says what is wrong with it.
        return []
