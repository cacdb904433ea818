"""Write ONNX models to the scratch folder and read them back, whatever their size."""

import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from modelkiln.contract.steps import MODEL, data_file
from modelkiln.conversion.core import scratch

# Shape inference reads small tensors, so they stay in the model's own file.
INLINE_BYTES = 1024
_ROOM_FOR_THE_GRAPH = 2**26
_SOURCE = "modelkiln.source"  # The key, in an external tensor's `meta`, of the path that keeps its file.


def new_path(name: str = MODEL) -> Path:
    """A path in a new folder. The folder is deleted once neither this object nor a model loaded from it is in use."""
    return scratch.new_path(name)


def _initializers(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return {value: value.const_value for value in values if value.const_value is not None}


def _in_attributes(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    attributes = (attribute for node in model.graph.all_nodes() for attribute in node.attributes.values())
    return (attribute.as_tensor() for attribute in attributes if attribute.type == ir.AttributeType.TENSOR)


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in (*_initializers(model).values(), *_in_attributes(model)))


def save_draft(model: ir.Model) -> Path:
    """Save a model with its weights in other files, for as long as the returned object is kept.

    It goes into the folder that has most of its weights already, and those are not written again.
    """
    stored, shares = _initializers(model), Counter[scratch.ScratchPath]()
    for tensor in stored.values():
        if source := _source_of(tensor):
            shares[source] += tensor.nbytes
    if not shares or any(isinstance(tensor, ir.ExternalTensor) for tensor in _in_attributes(model)):
        return _save_with_its_weights(model, MODEL)
    ((home, _),) = shares.most_common(1)
    path = scratch.path_beside(home)
    others = {
        value: tensor
        for value, tensor in stored.items()
        if _source_of(tensor) != home and (_is_large(tensor) or isinstance(tensor, ir.ExternalTensor))
    }
    written = ir.external_data.convert_tensors_to_external(list(others.values()), path.parent, data_file(path.name))
    try:
        for value, tensor in zip(others, written, strict=True):
            value.const_value = tensor
        ir.save(model, path)
    finally:
        for value, own in others.items():
            value.const_value = own
    return path


def draft_size(model: ir.Model, path: Path) -> int:
    """The size of a model with its weights, where `path` is its draft."""
    return path.stat().st_size + sum(tensor.nbytes for tensor in _initializers(model).values() if _is_large(tensor))


def _source_of(tensor: ir.TensorProtocol) -> scratch.ScratchPath | None:
    return tensor.meta.get(_SOURCE) if isinstance(tensor, ir.ExternalTensor) else None


def _save_with_its_weights(model: ir.Model, name: str) -> Path:
    """Save a model with its weights in a second file, which is written without a copy in memory."""
    path = new_path(name)
    ir.save(model, path, external_data=data_file(name), size_threshold_bytes=INLINE_BYTES)
    return path


def save_for_delivery(model: ir.Model, name: str = MODEL) -> Path:
    """Save a model as one file, unless that would pass the 2 GB that a protocol buffer can hold."""
    if weight_bytes(model) > onnx.checker.MAXIMUM_PROTOBUF - _ROOM_FOR_THE_GRAPH:
        return _save_with_its_weights(model, name)
    model, path = model.clone(), new_path(name)
    stored = ((key, value.const_value) for key, value in model.graph.initializers.items())
    large = {key: tensor for key, tensor in stored if tensor is not None and _is_large(tensor)}
    for key in large:
        model.graph.initializers.pop(key)
    ir.external_data.load_to_model(model)
    with path.open("wb") as file:
        _write(file, ir.to_proto(model), large)
    return path


def _is_large(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes > INLINE_BYTES


def _write(file: BinaryIO, model: onnx.ModelProto, weights: Mapping[str, ir.TensorProtocol]) -> None:
    """The weights join the graph as it is written. Serialising them would hold three copies of each in memory."""
    graph, heads = model.graph.SerializeToString(deterministic=True), []
    for name, tensor in weights.items():
        head = onnx.TensorProto(name=name, dims=tensor.shape.numpy(), data_type=tensor.dtype).SerializeToString()
        head += _field_start(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, tensor.nbytes)
        heads.append(_field_start(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(head) + tensor.nbytes) + head)
    size = len(graph) + sum(map(len, heads)) + sum(tensor.nbytes for tensor in weights.values())
    file.write(onnx.ModelProto(ir_version=model.ir_version).SerializeToString())
    file.write(_field_start(onnx.ModelProto.GRAPH_FIELD_NUMBER, size) + graph)
    for head, tensor in zip(heads, weights.values(), strict=True):
        file.write(head)
        if isinstance(tensor, ir.ExternalTensor):
            tensor.tofile(file)  # From file to file, so that its pages are never mapped.
        else:
            file.write(tensor.tobytes())
    model.ClearField("ir_version")
    model.ClearField("graph")
    file.write(model.SerializeToString(deterministic=True))


def _field_start(number: int, size: int) -> bytes:
    """The key and the length of a field of bytes, as protocol buffers write them."""
    groups = [(size >> shift) & 0x7F for shift in range(0, max(size.bit_length(), 1), 7)]
    return bytes([number << 3 | 2, *(group | 0x80 for group in groups[:-1]), groups[-1]])


def load(path: Path) -> ir.Model:
    """Load a model. Large external weights are mapped, not read."""
    model = ir.load(path)
    read_small_tensors(model)
    for tensor in (*_initializers(model).values(), *_in_attributes(model)):
        if isinstance(tensor, ir.ExternalTensor) and isinstance(path, scratch.ScratchPath):
            tensor.meta[_SOURCE] = path
    return model


def read_small_tensors(model: ir.Model) -> None:
    """Read the small external tensors into memory.

    Shape inference and the opset converter cannot follow a tensor to its file.
    """
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(tensor := value.const_value, ir.ExternalTensor) and not _is_large(tensor):
            value.const_value = ir.tensor(tensor.numpy().copy(), name=value.name)


def files_of(path: Path) -> list[Path]:
    data = path.with_name(data_file(path.name))
    return [data, path] if data.exists() else [path]


def move(path: Path, folder: Path) -> None:
    for file in files_of(path):
        shutil.move(file, folder / file.name)  # Landlock's first version refuses a rename between folders.


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_of(path))


def add_metadata(path: Path, entries: dict[str, str]) -> None:
    """Append metadata to a file. Protocol buffers merge when joined, so the validated bytes stay as they are."""
    extra = onnx.ModelProto()
    onnx.helper.set_model_props(extra, entries)
    with path.open("ab") as file:
        file.write(extra.SerializeToString())
