"""Load and freeze. Each format is a module with a `load` function that returns a `Source`."""

from importlib import import_module

from modelkiln.contract.report import Format
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import Context, Source

# By name, so that a job imports only the framework that it needs.
_MODULES: dict[Format, str] = {
    "tf_checkpoint": ".tensorflow.checkpoint",
    "tf_graph": ".tensorflow.frozen_graph",
    "tf_saved_model": ".tensorflow.saved_model",
    "keras": ".tensorflow.keras.source",
    "onnx": ".onnx_model",
}


def load_source(found: FoundModel, context: Context) -> Source:
    source: Source = import_module(_MODULES[found.format], __name__).load(found, context)
    return source
