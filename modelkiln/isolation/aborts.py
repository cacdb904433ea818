"""Explain a conversion process that a library has aborted, from its stage and the last lines of its log."""

import re
import signal

from modelkiln.contract.errors import Failure

# Python code cannot raise these. They come from a failed assertion, a bad address or an integer division by zero.
ABORTS = {signal.SIGABRT, signal.SIGSEGV, signal.SIGFPE}

# By a folder that its code is in, or that of our code which calls it. The first that is on a path counts.
_LIBRARIES = {
    **dict.fromkeys(("ai_edge_litert", "tflite"), "TFLite"),
    **dict.fromkeys(("tensorflow", "keras", "tf_keras", "tf2onnx"), "TensorFlow"),
    **dict.fromkeys(("torch", "pytorch"), "PyTorch"),
    **dict.fromkeys(("paddle", "paddle2onnx"), "Paddle"),
    "onnxruntime": "ONNX Runtime",
    "onnx": "ONNX",
    "h5py": "HDF5",
}
_DUMP = "Fatal Python error"  # faulthandler begins with this, and goes on with each thread's frames, innermost first.
_FRAME = re.compile(r'^  File "(?:.*/(?:site-packages|dist-packages|conversion))?(.*)/', re.MULTILINE)
_LAST_WORDS = re.compile(r"(?:^F[^]\n]{0,200}\] |^  what\(\): +)(.{1,300})", re.MULTILINE)


def abort_failure(stage: str, cause: str, log: str, has_samples: bool) -> Failure:
    """The failure for a process that died of one of `ABORTS`. `cause` is the signal in words."""
    before, _, dump = log.rpartition(_DUMP)
    said = "".join(f" It said: {words}" for words in _LAST_WORDS.findall(before)[-1:])
    message = f"{_library_in(dump)} crashed on this model in the {stage} stage ({cause}).{said}"
    if stage in ("recognise", "load"):
        hint = "Check that the file loads in its own framework. If so, save it again with a current release."
        return Failure(code="corrupt_model", message=message, hint=hint)
    if stage == "validate" and not has_samples:
        hint = "The inputs generated for validation may not be valid for this model. Send real ones as `samples`."
        return Failure(code="needs_options", message=message, hint=hint)
    hint = (
        "Set fixed input sizes with `inputs`, or find the part that crashes by converting less of the model with "
        "`inputs` and `outputs`. job.log shows where the crash happened."
    )
    return Failure(code="unsupported_op", message=message, hint=hint)


def _library_in(dump: str) -> str:
    """The library that the crashed thread was in. If that is one of a library's own, the others' frames tell."""
    others, _, crashed = dump.partition("Current thread")
    for path in _FRAME.findall(f"{crashed}\n{others}"):
        if name := next((name for folder, name in _LIBRARIES.items() if folder in path.split("/")), None):
            return name
    return "A library"
