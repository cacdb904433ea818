"""Write a Triton model repository: its configuration, its label files, its first state and its model."""

import shutil
import zipfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf.text_encoding import CEscape

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import TritonOptions
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.tensors import Array

_FLOATS = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16"}
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DATA_TYPES = _FLOATS | {name: name.upper() for name in (*_INTEGERS, "bool", "string")}
_IDLE_SECONDS = 60  # After so long without a request, Triton forgets a sequence. Its own default is one second.
_LIVE_SEQUENCES = 64


@dataclass(frozen=True)
class ServedState:
    """A piece of state that Triton keeps between the requests of a sequence."""

    input: TensorSpec
    output: str
    initial: Array


@dataclass(frozen=True)
class ServedModel:
    """A model as one of Triton's backends sees it. Shapes are whole, with the batch."""

    platform: str
    files: Mapping[str, Path]  # By their place in the version's folder.
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    max_batch_size: int
    dynamic_batching: bool
    shape_tensors: Collection[str] = ()
    further_lines: Sequence[str] = field(default_factory=list)
    state: Sequence[ServedState] = ()  # These are among `inputs` and `outputs`.


def write(path: Path, model: ServedModel, options: TritonOptions) -> None:
    """Write the zip. Its entries carry no date, so the same model gives the same bytes. Weights do not compress."""
    labels = labels_by_output(model.outputs, options)
    label_files = {name: f"labels{f'_{number}' * (len(labels) > 1)}.txt" for number, name in enumerate(labels)}
    texts: dict[str, str | bytes] = {"config.pbtxt": _config(model, options, label_files)}
    texts |= {f"initial_state/{number}": piece.initial.tobytes() for number, piece in enumerate(model.state)}
    texts |= {label_files[name]: "".join(f"{label}\n" for label in own) for name, own in labels.items()}
    draft = path.with_suffix(".draft")
    with zipfile.ZipFile(draft, "w") as archive:
        for name, text in texts.items():
            archive.writestr(_entry(f"{options.name}/{name}"), text)
        for name, file in model.files.items():
            entry = _entry(f"{options.name}/{options.version}/{name}", file.stat().st_size)
            with file.open("rb") as content, archive.open(entry, "w") as member:
                shutil.copyfileobj(content, member, 2**20)
    draft.rename(path)


def labels_by_output(outputs: Sequence[TensorSpec], options: TritonOptions) -> dict[str, list[str]]:
    """The outputs that have labels. Triton would give wrong names without a word, so a wrong count is refused."""
    scores = {spec.name: (spec.shape or [1])[-1] for spec in outputs}
    if isinstance(options.labels, dict):
        labels = {match_name(name, scores, "output"): own for name, own in options.labels.items()}
    else:
        fitting = [name for name, count in scores.items() if count == len(options.labels)]
        labels = dict.fromkeys(fitting or scores, options.labels) if options.labels else {}
    is_a_guess = isinstance(options.labels, list) and len(scores) > 1
    for name, own in labels.items():
        if scores[name] != len(own) and (isinstance(scores[name], int) or is_a_guess):
            shapes = listed(f"{spec.name} is {spec.shape}" for spec in outputs if spec.name in labels)
            message = f"`triton.labels` has {len(own)} labels, which does not match the number of scores: {shapes}."
            hint = 'Give one label for each score on the last axis, as a list or as {"OUTPUT": [...]}.'
            raise ModelkilnError("invalid_options", message, hint)
    return labels


def _config(model: ServedModel, options: TritonOptions, label_files: Mapping[str, str]) -> str:
    lines = [f"name: {_quoted(options.name)}", f'platform: "{model.platform}"']
    lines.append(f"max_batch_size: {model.max_batch_size}")
    lines += _sequence_batching(model) if model.state else ["dynamic_batching {}"] * model.dynamic_batching
    # ONNX Runtime's backend finds the shape of a scalar only among the outputs.
    implicit = {piece.input.name for piece in model.state} | {
        piece.output for piece in model.state if piece.input.shape
    }
    for side, specs in (("input", model.inputs), ("output", model.outputs)):
        for spec in (spec for spec in specs if spec.name not in implicit):
            fields = [f"name: {_quoted(spec.name)}", f"data_type: TYPE_{DATA_TYPES[spec.dtype]}"]
            fields += _dimensions(spec, is_batched=model.max_batch_size > 0)
            fields += ["is_shape_tensor: true"] if spec.name in model.shape_tensors else []
            if side == "output" and spec.name in label_files:
                fields.append(f"label_filename: {_quoted(label_files[spec.name])}")
            lines += [f"{side} {{", *(f"  {each}" for each in fields), "}"]
    return "\n".join([*lines, *model.further_lines]) + "\n"


def _sequence_batching(model: ServedModel) -> list[str]:
    """The strategy `oldest` joins only requests of one shape, and pads no batch with rows that have no sequence."""
    is_batched, lines = model.max_batch_size > 0, list[str]()
    for number, piece in enumerate(model.state):
        dtype = f"data_type: TYPE_{DATA_TYPES[piece.input.dtype]}"
        first = list(piece.initial.shape[is_batched:]) or [1]
        lines += [
            "state {",
            f"  input_name: {_quoted(piece.input.name)}",
            f"  output_name: {_quoted(piece.output)}",
            f"  {dtype}",
            f"  {_dimensions(piece.input, is_batched=is_batched)[0]}",
            f'  initial_state {{ name: "saved" {dtype} dims: {first} data_file: "{number}" }}',
            "}",
        ]
    return [
        "sequence_batching {",
        f"  max_sequence_idle_microseconds: {_IDLE_SECONDS * 10**6}",
        f"  oldest {{ max_candidate_sequences: {_LIVE_SEQUENCES} }}",
        *(f"  {line}" for line in lines),
        "}",
    ]


def _dimensions(spec: TensorSpec, *, is_batched: bool) -> list[str]:
    """The lines that give a tensor's shape.

    `dims` may not be empty. Triton takes an empty `reshape` only behind a batch, and a true scalar as [1].
    """
    sizes = [size if isinstance(size, int) else -1 for size in spec.shape or ()][is_batched:]
    return [f"dims: {sizes}"] if sizes else ["dims: [1]", *["reshape { shape: [] }"] * is_batched]


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'


def _entry(name: str, size: int = 0) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    entry.file_size, entry.external_attr = size, 0o644 << 16
    return entry
