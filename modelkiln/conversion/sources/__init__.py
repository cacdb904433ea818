"""The source formats. Each has a module whose `load` returns a `Source`, and an entry here."""

from collections.abc import Collection
from dataclasses import dataclass
from importlib import import_module

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.report import Format
from modelkiln.contract.versions import missing_extra
from modelkiln.conversion.recognise.found import FoundModel
from modelkiln.conversion.sources.interface import Context, Source

# The pipeline honours these for every format.
COMMON_OPTIONS = {
    *("model", "rename_inputs", "rename_outputs", "inputs_as_nchw", "outputs_as_nchw", "opset", "dynamic_batch"),
    *("optimize", "precision", "validation", "tensorrt", "triton", "labels", "webhook"),
}
_IO = ("inputs", "outputs")


@dataclass(frozen=True)
class SourceFormat:
    """A format's entry. Its module is imported by name, so that a job imports only the framework that it needs."""

    module: str
    options: Collection[str]  # Those that it honours besides the common ones. Any other is refused.


FORMATS: dict[Format, SourceFormat] = {
    "tf_checkpoint": SourceFormat(
        ".tensorflow.checkpoint", (*_IO, "constants", "signature", "checkpoint", "moving_averages")
    ),
    "tf_graph": SourceFormat(".tensorflow.frozen_graph", (*_IO, "constants")),
    "tf_saved_model": SourceFormat(
        ".tensorflow.saved_model", (*_IO, "constants", "signature", "tag", "moving_averages")
    ),
    "keras": SourceFormat(".tensorflow.keras.source", _IO),
    "tflite": SourceFormat(".tensorflow.tflite.source", (*_IO, "signature")),
    "onnx": SourceFormat(".onnx.source", (*_IO, "constants")),
    "pytorch": SourceFormat(".pytorch.source", _IO),
    "paddle": SourceFormat(".paddle.source", _IO),
}


def load_source(found: FoundModel, context: Context) -> Source:
    if extra := missing_extra(found.format):
        message = f"{found.main.name} is {found.main.kind.value}, and this installation lacks the `{extra}` extra."
        hint = f"Have modelkiln[{extra}] installed where jobs run, or export the model to ONNX and upload that."
        raise ModelkilnError("unrecognized_model", message, hint, extra=extra)
    entry = FORMATS[found.format]
    for key in context.options.model_dump(exclude_defaults=True, exclude={*COMMON_OPTIONS, *entry.options}):
        message = f"`{key}` does not apply to this model, whose format is {found.format}."
        raise ModelkilnError("invalid_options", message, f"Leave `{key}` out.")
    source: Source = import_module(entry.module, __name__).load(found, context)
    return source
