"""`triton.zip`: a model repository for Triton Inference Server."""

import shutil
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from google.protobuf.text_encoding import CEscape

from modelkiln.contract.options import TensorRTOptions
from modelkiln.contract.report import Report, TensorSpec
from modelkiln.contract.steps import ENGINE, MODEL
from modelkiln.conversion import onnx_files

_NAME = "model"
_ONNX_BATCH_LIMIT = 64
_TYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16"}


def write_for_onnx(path: Path, model: Path, report: Report) -> None:
    files = onnx_files.files_of(model)
    # With external weights, Triton wants a folder in the model's place.
    places = (
        {f"{MODEL}/{MODEL if file == model else file.name}": file for file in files}
        if len(files) > 1
        else {MODEL: model}
    )
    limit = _ONNX_BATCH_LIMIT if _leads_with_the_batch(report) else 0
    _write(path, _config("onnxruntime_onnx", limit, report.inputs, report.outputs, ()), places)


def write_for_engine(path: Path, plan: Path, report: Report, options: TensorRTOptions) -> None:
    engine = report.engine
    assert engine
    spans = [profile[report.inputs[0].name] for profile in engine.profiles if report.inputs[0].name in profile]
    # Triton may send a batch of one, and puts the batch size in front of a shape input.
    is_batched = _leads_with_the_batch(report) and not engine.shape_inputs and min(span.min[0] for span in spans) == 1
    limit = max(span.max[0] for span in spans) if is_batched else 0
    config = _config("tensorrt_plan", limit, engine.inputs, engine.outputs, engine.shape_inputs)
    if len(engine.profiles) > 1:
        numbers = ", ".join(_quoted(str(number)) for number in range(len(engine.profiles)))
        config += f"instance_group {{ kind: KIND_GPU profile: [{numbers}] }}\n"
    if options.version_compatible:
        config += "# Start Triton with --backend-config=tensorrt,version-compatible=true\n"
    _write(path, config, {ENGINE: plan})


def _leads_with_the_batch(report: Report) -> bool:
    leading = {(spec.shape or [0])[0] for spec in (*report.inputs, *report.outputs)}
    elsewhere = {size for spec in (*report.inputs, *report.outputs) for size in (spec.shape or [])[1:]}
    return len(leading) == 1 and isinstance(next(iter(leading)), str) and leading.isdisjoint(elsewhere)


def _config(
    platform: str,
    max_batch: int,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    shape_inputs: Collection[str],
) -> str:
    lines = [f'name: "{_NAME}"', f'platform: "{platform}"', f"max_batch_size: {max_batch}"]
    for side, specs in (("input", inputs), ("output", outputs)):
        for spec in specs:
            sizes = [size if isinstance(size, int) else -1 for size in spec.shape or ()][bool(max_batch) :]
            fields = [f"name: {_quoted(spec.name)}", f"data_type: TYPE_{_TYPES.get(spec.dtype, spec.dtype.upper())}"]
            fields += (
                [f"dims: {sizes}"] if sizes else ["dims: [1]", "reshape { shape: [] }"]
            )  # `dims` may not be empty.
            fields += ["is_shape_tensor: true"] if side == "input" and spec.name in shape_inputs else []
            lines += [f"{side} {{", *(f"  {field}" for field in fields), "}"]
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'


def _write(path: Path, config: str, files: Mapping[str, Path]) -> None:
    """Entries carry no date, so the same model gives the same bytes. Weights do not compress."""
    draft = path.with_suffix(".draft")
    with zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(_entry("config.pbtxt", len(config)), config)
        for name, file in files.items():
            with file.open("rb") as content, archive.open(_entry(f"1/{name}", file.stat().st_size), "w") as member:
                shutil.copyfileobj(content, member, 2**20)
    draft.rename(path)


def _entry(name: str, size: int) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(f"{_NAME}/{name}")
    entry.file_size, entry.external_attr = size, 0o644 << 16
    return entry
