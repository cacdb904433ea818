"""Write ONNX models to the scratch folder and read them back, whatever their size."""

import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir

from modelkiln.contract.steps import MODEL, data_file

# Shape inference reads small tensors, so they stay in the model's own file.
INLINE_BYTES = 1024
_ROOM_FOR_THE_GRAPH = 2**26


def new_path(name: str = MODEL) -> Path:
    return Path(tempfile.mkdtemp(prefix="onnx-")) / name


def weight_bytes(model: ir.Model) -> int:
    stored = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    attributes = (attribute for node in model.graph.all_nodes() for attribute in node.attributes.values())
    inline = [attribute.as_tensor() for attribute in attributes if attribute.type == ir.AttributeType.TENSOR]
    return sum(tensor.nbytes for tensor in (*stored, *inline) if tensor is not None)


def save_draft(model: ir.Model, name: str = MODEL) -> Path:
    """With the weights in a second file, which is written without a copy in memory."""
    path = new_path(name)
    ir.save(model, path, external_data=data_file(name), size_threshold_bytes=INLINE_BYTES)
    return path


def save_for_delivery(model: ir.Model, name: str = MODEL) -> Path:
    """As one file, unless that would pass the 2 GB that a protocol buffer can hold."""
    if weight_bytes(model) > onnx.checker.MAXIMUM_PROTOBUF - _ROOM_FOR_THE_GRAPH:
        return save_draft(model, name)
    model = model.clone()
    ir.external_data.load_to_model(model)
    path = new_path(name)
    path.write_bytes(ir.to_proto(model).SerializeToString(deterministic=True))
    return path


def load(path: Path) -> ir.Model:
    """External weights are mapped, not read."""
    return ir.load(path)


def files_of(path: Path) -> list[Path]:
    data = path.with_name(data_file(path.name))
    return [data, path] if data.exists() else [path]


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_of(path))


def add_metadata(path: Path, entries: dict[str, str]) -> None:
    """Protocol buffers merge when joined, so the validated bytes stay as they are."""
    extra = onnx.ModelProto()
    onnx.helper.set_model_props(extra, entries)
    with path.open("ab") as file:
        file.write(extra.SerializeToString())
