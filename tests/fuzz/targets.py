"""The parsers, each with well-formed inputs to start from."""

import base64
import bz2
import collections
import gzip
import io
import json
import lzma
import marshal
import pickle
import shutil
import tarfile
import zipfile

from google.protobuf import text_format
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from modelkiln.contract.options import Options
from modelkiln.contract.report import Findings
from modelkiln.contract.steps import StepLimits, Workspace
from modelkiln.conversion.recognise import recognise, record_unused_files
from modelkiln.conversion.recognise.found import File, Kind
from modelkiln.conversion.recognise.pickles import refuse_torch_file
from modelkiln.conversion.recognise.wire import protobuf_kind
from modelkiln.conversion.sources.tensorflow.keras import bytecode
from tests import onnx_models

_TEXT_GRAPH = """node { name: "x" op: "Placeholder" } node { name: "v" op: "Const"
attr { key: "value" value { tensor { dtype: DT_FLOAT tensor_shape { dim { size: 2 } } } } } }"""
_GRAPH = text_format.Parse(_TEXT_GRAPH, GraphDef())
_MESSAGES = [
    onnx_models.doubling(),
    _GRAPH.SerializeToString(),
    MetaGraphDef(meta_info_def={"tags": ["serve"]}, graph_def=_GRAPH).SerializeToString(),
    SavedModel(
        saved_model_schema_version=1, meta_graphs=[{"meta_info_def": {}, "graph_def": _GRAPH}]
    ).SerializeToString(),
]


def _zip(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return stream.getvalue()


def _tar(members):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            (entry := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return stream.getvalue()[:4096]


_STATE = {"_parameters": collections.OrderedDict(w=[1.5, 2**70, b"x"]), "_modules": {"é": (None, True)}}
_PICKLES = [
    *(_zip({"m/data.pkl": pickle.dumps(_STATE, 2), "m/version": b"3"}, method) for method in (0, zipfile.ZIP_DEFLATED)),
    *(
        b"".join(
            pickle.dumps(each, 2 if each is not _STATE else protocol)
            for each in (0x1950A86A20F9469CFC6C, 1001, {}, _STATE)
        )
        for protocol in (0, 2, 5)
    ),
]
_CHECKPOINT = {
    "run/model.ckpt-5.meta": _MESSAGES[2],
    "run/model.ckpt-5.index": bytes.fromhex("0057fb808b247547db"),
    "run/model.ckpt-5.data-00000-of-00001": b"1234",
    "run/checkpoint": b'model_checkpoint_path: "model.ckpt-5"',
}
_MODEL = {"folder/größe.onnx": _MESSAGES[0]}
_UPLOADS = [
    *_MESSAGES,
    *_PICKLES,
    *(
        _zip(_MODEL, method)
        for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
    ),
    *(_zip(_CHECKPOINT, zipfile.ZIP_STORED), _tar(_CHECKPOINT), _tar(_MODEL), gzip.compress(_tar(_MODEL), mtime=0)),
    *(gzip.compress(_MESSAGES[0], mtime=0), bz2.compress(_MESSAGES[0]), lzma.compress(_MESSAGES[0])),
    _tar({"config.json": b'{"architectures": ["Bert"]}', "model.safetensors": b'\x08\0\0\0\0\0\0\0{"a": 1}'}),
    _TEXT_GRAPH.encode(),
    b'{"class_name": "Sequential", "config": {"layers": []}}',
    b'{"modelTopology": {"node": []}, "weightsManifest": [{"paths": ["a"]}]}',
    b'[{"idx": 0, "path": "", "type": "sentence_transformers.models.Transformer"}]',
    b'# Caffe\nname: "n"\nlayer { name: "a" bottom: "b" }',
    b"\x0a\x01n\x12\x20\x12\x01a\x1a\x01b\x22\x01c\x28\x04",
    b"[net]\nbatch=1\n[convolutional]\n",
    b"\x89HDF\r\n\x1a\n" + bytes(100),
]
_FUNCTIONS = [marshal.dumps(each.__code__) for each in (lambda x: x / 127.5 - 1, lambda x: -((x * x) ** 2) + 0.5 * x)]
_OPTIONS = [
    {"inputs": "x:0[1,-1,batch],y", "outputs": ["a", "b"], "constants": {"c": [[1.5, True], {"k": "é"}]}, "opset": 17},
    {"inputs": [{"name": "x", "shape": ["3", None], "dtype": "F32"}], "rename_inputs": {"x": "y"}, "code": "m.py:Net"},
    {"tensorrt": {"profiles": [{"x": {"min": [1], "opt": [2], "max": [3]}}], "gpu": "L4"}, "labels": {"a": 1}},
    {"preprocess": {"scale": "1/255.0", "resize": [2, 3], "mean": 1}, "triton": {"labels": {"y": ["a", 2]}}},
    {"validation": {"atol": 1e-3, "strict": "yes"}, "webhook": "https://example.org/a?b", "dynamic_batch": "AUTO"},
]


def _recognition(data, folder):
    workspace, findings = Workspace(folder / "job"), Findings()
    shutil.rmtree(workspace.root, ignore_errors=True)
    workspace.create()
    (workspace.upload / "upload").write_bytes(data)
    found = recognise(workspace, Options(), StepLimits(max_unpacked_bytes=2**24, max_files=100), findings)
    record_unused_files(found, Options(), findings)
    findings.model_dump_json()


def _pickle(data, folder):
    (folder / "m.pt").write_bytes(data)
    raise refuse_torch_file(File("m.pt", folder / "m.pt", Kind.TORCH_PICKLE))


def _bytecode(data, _folder):
    for encoded in (base64.b64encode(data).decode(), data.decode("latin-1")):
        if expression := bytecode.read_arithmetic(encoded):
            bytecode.spelled(expression)


def _options(data, _folder):
    """What is accepted has to be stored as strict JSON, and mean the same when a worker reads it."""
    options = Options.parse(data)
    assert (
        Options.model_validate(json.loads(json.dumps(options.as_given(), allow_nan=False, ensure_ascii=False).encode()))
        == options
    )


TARGETS = {
    "recognition": (_recognition, _UPLOADS),
    "wire": (lambda data, _folder: protobuf_kind(memoryview(data)), _MESSAGES),
    "pickle": (_pickle, _PICKLES),
    "bytecode": (_bytecode, _FUNCTIONS),
    "options": (_options, [json.dumps(each).encode() for each in _OPTIONS]),
}
