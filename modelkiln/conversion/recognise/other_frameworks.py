"""Name the framework of a file that we do not take, and say how to get one that we do."""

import re

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.recognise.found import File

_HEAD_BYTES = 2**13
_COMPILED = "It was built for one runtime, and cannot be converted back. Upload the model that it was built from."
_FROM_JAX = (
    "It holds weights and no network. Restore them in Python, save the function as a SavedModel with jax2tf, and "
    "convert that with tf.lite.TFLiteConverter for upload. Or build the model in Keras 3 and upload its .keras file."
)


def _through(tool: str) -> str:
    return f"Convert it to ONNX with {tool}, and upload the .onnx file."


# What the file is, the hint, and patterns of which any one matches at its start.
_FRAMEWORKS: tuple[tuple[str, str, *tuple[bytes, ...]], ...] = (
    ("a GGUF or GGML model, for llama.cpp and similar runtimes", _COMPILED, rb"GGUF|lmgg|fmgg|tjgg"),
    ("a TensorRT engine", _COMPILED, rb"(....\{.*?\})?[fp]trt"),  # Ultralytics puts JSON before it.
    ("a model in ONNX Runtime's ORT format", _COMPILED, rb"....ORTM"),
    ("an ExecuTorch program", _COMPILED, rb"....ET\d\d"),
    ("a Rockchip RKNN model", _COMPILED, rb"RKNN"),
    ("a Hailo HEF model", _COMPILED, rb"\x01HEF"),
    ("an ncnn model", _COMPILED, rb"7767517\s"),
    ("an OpenVINO IR model", _COMPILED, rb"\s*(<\?xml[^>]*>\s*)?<net\s[^>]*>\s*<layers"),
    (
        "a Darknet model",
        "Load its .cfg and .weights in a PyTorch or Keras port of the network, and upload what that saves or exports.",
        rb"(\s|[#;][^\n]*\n)*\[net(work)?\]\s.*^\[(convolutional|connected|crop|rnn|gru|lstm)\]",
        rb"\0{4}[\x01\x02]\0{3}[\x00-\x05]\0{3}",
    ),
    (
        "an MXNet model",
        _through("MXNet's own exporter, mx2onnx, from its -symbol.json and .params"),
        rb'\s*\{\s*"nodes"\s*:\s*\[\s*\{\s*"op"\s*:\s*"null"',
        rb"\x12\x01\0{14}",
    ),
    (
        "a Lua Torch (Torch7) file",
        "Build the network in PyTorch, copy the weights into it, and upload it as TorchScript or a .pt2.",
        rb"[\x03\x04]\0\0\0\x01\0\0\0.{0,200}\x03\0\0\0V 1",
    ),
    ("an XGBoost model", _through("onnxmltools"), rb'\s*\{\s*"learner"|\{L\0{7}\x07learner|binf|.{0,200}gbtree'),
    ("a LightGBM model", _through("onnxmltools"), rb"tree\s+version=v\d"),
    ("a CatBoost model", _through("CatBoost's own ONNX export"), rb"CBM1"),
    ("a pickled XGBoost or LightGBM model", _through("onnxmltools"), rb"\x80[\x02-\x05].{0,40}(xgboost|lightgbm)\."),
    ("a pickled scikit-learn model", _through("skl2onnx"), rb"\x80[\x02-\x05].{0,200}sklearn\."),
    ("a Flax checkpoint, from JAX", _FROM_JAX, rb"[\x81-\x8f\xde].*\x93[\x90-\x96].{0,30}float(16|32)[\xc4-\xc6]"),
    (
        "part of an Orbax checkpoint, from JAX",
        _FROM_JAX,
        rb'\s*\{.*"(tree_metadata|commit_timestamp_nsecs)"\s*:',
        rb"\x0c\xdb\x3a\x2a",  # An OCDBT manifest.
    ),
    (
        "a Core ML model",
        _COMPILED,
        rb"\x08[\x01-\x10]\x12[\x80-\xff]{0,3}[\x00-\x7f]\x0a[\x80-\xff]?[\x00-\x7f]\x0a.[ -~]+[\x12\x1a]",
        rb"\s*\{.*com\.apple\.CoreML",  # The manifest of an .mlpackage.
        rb'\s*\{.*"storage"\s*:\s*"model\.espresso\.weights"',  # A compiled .mlmodelc.
    ),
    (
        "a Caffe model",
        _through("a Caffe converter such as caffe2onnx, from its .prototxt and .caffemodel"),
        rb'[^\0]*^[ \t]*layers?\s*:?\s*\{[^\0]*?\b(bottom|top)\s*:\s*["\']',
        # The network's name and inputs, then a layer: field 100 with its name and type, or field 2 of the old form.
        rb"(\x0a.[ -~]*)?([\x1a\x42].{0,80})?\xa2\x06[\x80-\xff]{0,4}[\x00-\x7f]\x0a.[ -~]+\x12",
        rb"(\x0a.[ -~]*)?\x12[\x80-\xff]{0,4}[\x00-\x7f]([\x12\x1a].[ -~]+?)+\x22.[ -~]+\x28[\x01-\x27]",
    ),
    (
        "a Caffe2 model",
        _through("the ONNX front end of Caffe2, which came with PyTorch 1"),
        rb'[^\0]*^[ \t]*op\s*\{\s*(input|output)\s*:\s*"',
        rb"(\x0a.[ -~]*)?\x12[\x80-\xff]{0,4}[\x00-\x7f]([\x0a\x12\x1a].[!#-~]*)+\x22.(\w+Fill|Conv|FC|[A-Z]\w+[*2])",
    ),
)


def of_another_framework(files: list[File]) -> ModelkilnError | None:
    """The error for the first of the files that another framework wrote, if one did."""
    for file in files:
        with file.path.open("rb") as stream:
            head = stream.read(_HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
        for what, hint, *patterns in _FRAMEWORKS:
            if any(re.match(pattern, head, re.DOTALL | re.MULTILINE) for pattern in patterns):
                message = f"{file.name} is {what}, which Modelkiln does not convert."
                return ModelkilnError("unrecognized_model", message, hint)
    return None
