"""The source formats. Each has a module whose `load` returns a `Source`, and an entry here."""

from collections.abc import Collection
from dataclasses import dataclass
from importlib import import_module

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import Options
from modelkiln.contract.versions import has_extra, missing_extra
from modelkiln.conversion.recognise.folders import FOLDER_KINDS, TORCH_WEIGHTS
from modelkiln.conversion.recognise.found import FoundModel, Kind
from modelkiln.conversion.sources.interface import Context, Source

# The pipeline honours these for every format.
COMMON_OPTIONS = {
    *("model", "rename_inputs", "rename_outputs", "inputs_as_nchw", "outputs_as_nchw", "opset", "dynamic_batch"),
    *("optimize", "precision", "target", "quantization", "validation", "tensorrt", "triton", "labels", "webhook"),
    "preprocess",
}
_IO = ("inputs", "outputs")
_GRAPH = (*_IO, "constants", "inference_mode")
_WITH_VARIABLES = (*_GRAPH, "signature", "moving_averages", "weights")
_KERAS = (Kind.KERAS_H5, Kind.KERAS_ZIP, Kind.KERAS_JSON)
_FROM_TRAINING = (*_IO, "inference_mode", "weights")
_FOLDER = (*_IO, "weights", "code", "task", "use_cache")


@dataclass(frozen=True)
class SourceFormat:
    """A format's entry. Its module is imported by name, so that a job imports only the framework that it needs."""

    kinds: Collection[Kind]  # Those of the main files that it loads.
    module: str
    options: Collection[str]  # Those that it honours besides the common ones. Any other is refused.
    extra: str | None = None  # One that it needs besides its format's.


FORMATS = (
    SourceFormat((Kind.META_GRAPH, Kind.BARE_GRAPH), ".tensorflow.checkpoint", (*_WITH_VARIABLES, "checkpoint")),
    SourceFormat((Kind.SAVED_MODEL,), ".tensorflow.saved_model", (*_WITH_VARIABLES, "tag")),
    SourceFormat((Kind.FROZEN_GRAPH,), ".tensorflow.frozen_graph", _GRAPH),
    SourceFormat(_KERAS, ".tensorflow.keras.source", (*_FROM_TRAINING, "code")),
    SourceFormat((Kind.TFJS_GRAPH,), ".tensorflow.tfjs.graph_model", _GRAPH),
    SourceFormat((Kind.TFJS_OLD_GRAPH,), ".tensorflow.tfjs.graph_model", (*_GRAPH, "weights")),
    SourceFormat((Kind.TFJS_LAYERS,), ".tensorflow.tfjs.layers_model", (*_IO, "inference_mode")),
    SourceFormat((Kind.TFLITE,), ".tensorflow.tflite.source", (*_IO, "signature")),
    SourceFormat((Kind.ONNX,), ".onnx.source", _GRAPH),
    SourceFormat((Kind.TORCHSCRIPT, Kind.TORCH_EXPORT), ".pytorch.source", _FROM_TRAINING),
    SourceFormat(TORCH_WEIGHTS, ".pytorch.own_code.source", (*_IO, "weights", "code")),
    SourceFormat(FOLDER_KINDS, ".pytorch.huggingface.source", _FOLDER, "huggingface"),
    SourceFormat((Kind.PADDLE,), ".paddle.source", (*_IO, "weights")),
)


def load_source(found: FoundModel, context: Context) -> Source:
    source: Source = import_module(format_for(found, context.options).module, __name__).load(found, context)
    return source


def format_for(found: FoundModel, options: Options) -> SourceFormat:
    """The entry for a model. Raises if this installation cannot load it, or an option does not apply to it."""
    entry = next(entry for entry in FORMATS if found.main.kind in entry.kinds)
    if extra := entry.extra if entry.extra and not has_extra(entry.extra) else missing_extra(found.format):
        message = f"{found.main.name} is {found.main.kind.value}, and this installation lacks the `{extra}` extra."
        hint = f"Install modelkiln[{extra}] where jobs run, or export the model to ONNX and upload that."
        raise ModelkilnError("unrecognized_model", message, hint, extra=extra)
    for key in options.model_dump(exclude_defaults=True, exclude={*COMMON_OPTIONS, *entry.options}):
        message = f"`{key}` does not apply to this model, whose format is {found.format}."
        raise ModelkilnError("invalid_options", message, f"Leave `{key}` out.")
    return entry
