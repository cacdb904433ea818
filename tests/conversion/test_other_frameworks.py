"""An upload from a framework that we do not take is refused under that framework's name."""

import struct

import numpy as np
import pytest

from tests.support import convert


def field(number, content):
    """A protocol buffer's field with a message or a string of fewer than 128 bytes."""
    key = number << 3 | 2
    return (bytes([key]) if key < 128 else bytes([key & 127 | 128, key >> 7])) + bytes([len(content)]) + content


FILES = [
    ("Caffe model", b'# Net\nname: "n"\ninput: "data"\nlayer {\n  name: "c"\n  type: "ReLU"\n  bottom: "data"\n}'),
    ("Caffe model", field(1, b"LeNet") + field(100, field(1, b"conv1") + field(2, b"Convolution"))),
    ("Caffe model", field(1, b"VGG") + field(2, field(2, b"data") + field(3, b"c1") + field(4, b"c1") + b"\x28\x04")),
    ("Caffe2", field(1, b"n") + field(2, field(2, b"w") + field(3, b"") + field(4, b"GivenTensorFill"))),
    ("Caffe2", b'name: "n"\nop {\n  input: "data"\n  output: "c"\n  type: "Conv"\n}'),
    ("Darknet", b"# Testing\n[net]\nbatch=1\n\n[convolutional]\nfilters=16\n"),
    ("Darknet", struct.pack("<iiiq4f", 0, 2, 5, 32013312, 1, 2, 3, 4)),
    ("MXNet", b'{\n "nodes": [\n  {\n   "op": "null", "name": "data", "inputs": []}]}'),
    ("MXNet", struct.pack("<3Q", 0x112, 0, 2)),
    ("Core ML", b"\x08\x04" + field(2, field(1, field(1, b"image") + field(2, b"Picture")))),
    ("Core ML", b'{"fileFormatVersion": "1.0.0", "itemInfoEntries": {"A": {"author": "com.apple.CoreML"}}}'),
    ("OpenVINO", b'<?xml version="1.0"?>\n<net name="m" version="11">\n\t<layers>'),
    ("ncnn", b"7767517\n3 3\nInput data 0 1 data"),
    ("GGUF", b"GGUF\3\0\0\0"),
    ("TensorRT", b"ftrt\0\0\0\0"),
    ("TensorRT", struct.pack("<i", 14) + b'{"stride": 32}ptrt\0\0\0\0'),
    ("ORT format", b"\x14\0\0\0ORTM"),
    ("ExecuTorch", b"\x1c\0\0\0ET12"),
    ("Flax", b"\x81\xa6params\x81\xa4bias\xc7\x11\x01\x93\x91\x01\xa7float32\xc4\x04\0\0\0\0"),
    ("Orbax", b'{"tree_metadata": {"(\'params\',)": {}}, "use_zarr3": false}'),
    ("face-api.js", b'[{"weights": [{"name": "conv0/filters", "shape": [3], "dtype": "float32"}], "paths": ["a"]}]'),
    ("XGBoost", b'{"learner":{"attributes":{}}}'),
    ("XGBoost", b"{L\0\0\0\0\0\0\0\7learner{"),
    ("LightGBM", b"tree\nversion=v4\nnum_class=1"),
    ("scikit-learn", b"\x80\x04\x95\x20\0\0\0\0\0\0\0\x8c\x10sklearn.pipeline"),
]


@pytest.mark.parametrize(("framework", "content"), FILES, ids=[framework for framework, _ in FILES])
def test_the_framework_is_named_whatever_the_file_is_called(tmp_path, framework, content):
    (tmp_path / "model").write_bytes(content)
    convert(tmp_path / "model").failed("unrecognized_model", framework)


def test_other_files_are_not_blamed_on_a_framework(tmp_path):
    (upload := tmp_path / "upload").mkdir()
    (upload / "README.md").write_text("Trained with Caffe, XGBoost and sklearn.\nlayer { is how it begins")
    (upload / "setup.cfg").write_text("[network]\nhost = localhost\n")
    for seed in range(20):
        (upload / f"{seed}.bin").write_bytes(np.random.default_rng(seed).bytes(9000))
    convert(upload).failed("unrecognized_model", "No model was found")
