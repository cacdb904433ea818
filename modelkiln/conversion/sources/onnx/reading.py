"""Read an uploaded ONNX file, with its external data."""

import math
import shutil
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, numpy_helper

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.filenames import relative_path
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.scratch import LARGE_WEIGHTS, release_unused
from modelkiln.conversion.passes import InlinePass, LiftConstantsPass
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.recognise.refusals import refuse_pointers
from modelkiln.conversion.recognise.wire import has_too_deep_graphs

STORED_WEIGHTS = "stored_weights"  # The key, in a graph's `meta`, of the number of initializers that its file has.


def invalid(found: FoundModel, error: BaseException) -> ModelkilnError:
    message = f"{found.main.name} is not a valid ONNX model: {gist(error)}"
    return ModelkilnError("corrupt_model", message, "Export it again, or upload the model that it came from.")


def refuse_malformed(found: FoundModel) -> None:
    """Raise if ONNX's own checker finds a fault. It is not asked first, since it refuses many files that run."""
    try:
        onnx.checker.check_model(found.main.path.resolve(), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        raise invalid(found, error) from error


def read_model(found: FoundModel, scratch: Path) -> ir.Model:
    """The upload, with its functions inlined and its nodes in order. Its arithmetic is untouched."""
    model = _parsed(found, scratch)
    if (size := found.main.path.stat().st_size) >= LARGE_WEIGHTS:  # In a file, the weights take no memory.
        count, model = model.graph.meta[STORED_WEIGHTS], onnx_files.load(onnx_files.save_draft(model))
        model.graph.meta[STORED_WEIGHTS] = count
        release_unused(size)
    return model


def _parsed(found: FoundModel, scratch: Path) -> ir.Model:
    try:
        proto = onnx.load_from_string(found.main.path.read_bytes())
    except DecodeError as error:
        if has_too_deep_graphs(memoryview(found.main.path.read_bytes())):  # The parser's error does not say so.
            raise RecursionError from error
        raise found.main.damaged() from error
    folder = scratch / "external"
    _as_utf8(proto)
    _gather_external_data(proto, found, folder)
    try:
        _densify(proto.graph)
        model = ir.from_proto(proto)
        ir.external_data.set_base_dir(model.graph, folder)
        model.graph.meta[STORED_WEIGHTS] = len(model.graph.initializers)
        InlinePass()(model)
        LiftConstantsPass()(model)
        onnx_files.read_small_tensors(model)
        model.graph.sort()
    except (ir.serde.SerdeError, ir.passes.PassError, ValueError, IndexError) as error:
        raise invalid(found, error.__cause__ or error) from error
    used = (value for node in model.graph.all_nodes() for value in node.inputs if value is not None)
    if unknown := [value.name for value in (*used, *model.graph.outputs) if _comes_from_nowhere(value)]:
        raise invalid(found, ValueError(f"no node produces the tensor {unknown[0]}"))
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    model.graph.name = model.graph.name or "graph"
    return model


def as_uploaded(found: FoundModel, scratch: Path, further: Sequence[str]) -> Path:
    """A file of the upload that ONNX Runtime can be given as it is, but for further outputs and its weights' paths."""
    if not (found.also_read or further):
        return found.main.path
    proto, folder = onnx.load_from_string(found.main.path.read_bytes()), scratch / "external"
    _as_utf8(proto)
    _gather_external_data(proto, found, folder)
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in further)
    folder.mkdir(exist_ok=True)
    (path := folder / "upload.onnx").write_bytes(proto.SerializeToString())
    return path


def _as_utf8(message: Message) -> None:
    """Escape the bytes of any name or comment that was written in another encoding. Unequal names stay unequal."""
    for field in _fields_with_text(message.DESCRIPTOR):
        value = getattr(message, field.name)
        if field.message_type:
            for inner in value if field.is_repeated else [value] * message.HasField(field.name):
                _as_utf8(inner)
        elif isinstance(value, bytes):
            setattr(message, field.name, value.decode(errors="backslashreplace"))
        elif field.is_repeated and bytes in map(type, value):
            value[:] = [each.decode(errors="backslashreplace") if isinstance(each, bytes) else each for each in value]


@cache
def _fields_with_text(kind: Any) -> list[Any]:
    return [field for field in kind.fields if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE)]


def _comes_from_nowhere(value: ir.Value) -> bool:
    return not (value.producer() or value.is_graph_input() or value.is_initializer())


def _gather_external_data(model: onnx.ModelProto, found: FoundModel, folder: Path) -> None:
    """Point the weights at the upload's own files. No other is read, whatever location the model states."""
    by_name = {file.name: file for file in found.others}
    for tensor in filter(external_data_helper.uses_external_data, external_data_helper._get_all_tensors(model)):
        stated = {entry.key: entry for entry in tensor.external_data}
        location = stated["location"].value if "location" in stated else ""
        path = relative_path(location.replace("..", "_") or "_")
        file = by_name.get(str(found.main.folder / path)) or by_name.get(str(found.main.folder / path.name))
        if file is None:
            message = f"{found.main.name} keeps its weights in {location}, which is not in the upload."
            raise ModelkilnError("missing_files", message, "Upload that file beside the model.")
        refuse_pointers([file])
        start = int(stated["offset"].value) if "offset" in stated else 0
        size = math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize)
        if start + size > file.path.stat().st_size:
            raise file.damaged(f"The weight {tensor.name} ends at byte {start + size:,}.")
        if file not in found.also_read:
            found.also_read.append(file)
            folder.mkdir(exist_ok=True)
            shutil.copyfile(file.path, folder / str(found.also_read.index(file)))  # onnx refuses links.
        stated["location"].value = str(found.also_read.index(file))


def _densify(graph: onnx.GraphProto) -> None:
    """Replace sparse initializers, which onnx-ir would drop, with dense ones."""
    for body in (graph, *_bodies_in(graph)):
        for sparse in body.sparse_initializer:
            values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
            dense = np.zeros(sparse.dims, values.dtype)
            dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
            body.initializer.append(numpy_helper.from_array(dense, sparse.values.name))


def _bodies_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield attribute.g
        yield from _bodies_in(attribute.g)
