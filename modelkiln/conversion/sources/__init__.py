"""Load and freeze. Each format is a module with a `load` function that returns a `Source`."""

from importlib import import_module

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.report import Format
from modelkiln.contract.versions import missing_extra
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import Context, Source

# By name, so that a job imports only the framework that it needs.
_MODULES: dict[Format, str] = {
    "tf_checkpoint": ".tensorflow.checkpoint",
    "tf_graph": ".tensorflow.frozen_graph",
    "tf_saved_model": ".tensorflow.saved_model",
    "keras": ".tensorflow.keras.source",
    "tflite": ".tensorflow.tflite.source",
    "onnx": ".onnx.source",
    "pytorch": ".pytorch.source",
    "paddle": ".paddle",
}


def load_source(found: FoundModel, context: Context) -> Source:
    if extra := missing_extra(found.format):
        message = f"{found.main.name} is {found.main.kind.value}, and this installation lacks the `{extra}` extra."
        hint = f"Have modelkiln[{extra}] installed where jobs run, or export the model to ONNX and upload that."
        raise ModelkilnError("unrecognized_model", message, hint, extra=extra)
    if found.format != "tf_saved_model":
        context.refuse_options("tag")
    source: Source = import_module(_MODULES[found.format], __name__).load(found, context)
    return source
