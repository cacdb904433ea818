"""Stands where ONNX Runtime's backend would, for a model whose state Triton keeps. It calls Triton's C interface.

Like that backend, it takes a scalar from a tensor of one element, and gives one only if `output` lists it.
"""

import ctypes
import functools
import json
import os
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import onnxruntime

_LIBRARY = ctypes.CDLL(os.environ["TRITON_LIBRARY"])
_TYPES = (None, "bool", *(f"{sign}int{8 << at}" for sign in ("u", "") for at in range(4)), "float16", "float32")
_FINAL = _RELEASE_ALL = _INTERNAL_ERROR = 1


def _call(name, *arguments):
    function = getattr(_LIBRARY, name)
    function.restype = c_void_p
    assert not function(*arguments), name


@functools.cache
def _session(path, _changed):
    return onnxruntime.InferenceSession(path)


def _model_of(instance):
    model, folder, message, text, size = c_void_p(), c_char_p(), c_void_p(), c_void_p(), c_uint64()
    _call("TRITONBACKEND_ModelInstanceModel", instance, byref(model))
    _call("TRITONBACKEND_ModelRepository", model, byref(c_int()), byref(folder))
    _call("TRITONBACKEND_ModelConfig", model, 1, byref(message))
    _call("TRITONSERVER_MessageSerializeToJson", message, byref(text), byref(size))
    path = Path(folder.value.decode(), "1/model.onnx")
    return _session(path, path.stat().st_mtime_ns), json.loads(ctypes.string_at(text, size.value))


def _read(request, name):
    tensor, kind, shape, rank, parts = c_void_p(), c_int(), POINTER(c_int64)(), c_uint32(), c_uint32()
    _call("TRITONBACKEND_RequestInput", request, name.encode(), byref(tensor))
    _call("TRITONBACKEND_InputProperties", tensor, None, byref(kind), byref(shape), byref(rank), None, byref(parts))
    content = b""
    for part in range(parts.value):
        place, size = c_void_p(), c_uint64()
        _call("TRITONBACKEND_InputBuffer", tensor, part, byref(place), byref(size), byref(c_int()), byref(c_int64()))
        content += ctypes.string_at(place, size.value)
    return np.frombuffer(content, _TYPES[kind.value]).reshape(shape[: rank.value])


def _described(name, array):
    return name.encode(), _TYPES.index(array.dtype.name), (c_int64 * array.ndim)(*array.shape), array.ndim


def _fill(function, tensor, array):
    place = c_void_p()
    _call(function, tensor, byref(place), c_uint64(array.nbytes), byref(c_int()), byref(c_int64()))
    ctypes.memmove(place, array.tobytes(), array.nbytes)


def _answer(session, config, request, response):
    feed = {end.name: _read(request, end.name) for end in session.get_inputs()}
    feed |= {end.name: feed[end.name].reshape(()) for end in session.get_inputs() if not end.shape}
    listed, kept = [each["name"] for each in config["output"]], config["sequence_batching"]["state"]
    for end, array in zip(session.get_outputs(), session.run(None, feed), strict=True):
        assert end.shape or end.name in listed, f"The configuration has no shape for the scalar {end.name}"
        array, tensor = np.atleast_1d(array), c_void_p()
        if end.name in listed:
            _call("TRITONBACKEND_ResponseOutput", response, byref(tensor), *_described(end.name, array))
            _fill("TRITONBACKEND_OutputBuffer", tensor, array)
        if end.name in (piece["output_name"] for piece in kept):
            _call("TRITONBACKEND_StateNew", byref(tensor), request, *_described(end.name, array))
            _fill("TRITONBACKEND_StateBuffer", tensor, array)
            _call("TRITONBACKEND_StateUpdate", tensor)


def execute(instance, requests, count):
    session, config = _model_of(c_void_p(instance))
    for request in map(c_void_p, (c_void_p * count).from_address(requests)):
        response, failure = c_void_p(), None
        _call("TRITONBACKEND_ResponseNew", byref(response), request)
        try:
            _answer(session, config, request, response)
        except Exception as error:
            _LIBRARY.TRITONSERVER_ErrorNew.restype = c_void_p
            failure = c_void_p(_LIBRARY.TRITONSERVER_ErrorNew(_INTERNAL_ERROR, repr(error).encode()))
        _call("TRITONBACKEND_ResponseSend", response, _FINAL, failure)
        _call("TRITONBACKEND_RequestRelease", request, _RELEASE_ALL)
