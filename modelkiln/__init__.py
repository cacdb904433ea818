"""Turn trained models into ONNX and TensorRT engines, and check each result against the original."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modelkiln.contract.errors import Failure, ModelkilnError
    from modelkiln.contract.job import Job
    from modelkiln.contract.options import Options
    from modelkiln.contract.report import Report
    from modelkiln.public.client import Client
    from modelkiln.public.comparison import Comparison, compare
    from modelkiln.public.conversion import Conversion, convert
    from modelkiln.public.errors import ConversionFailed, ServiceUnreachable

    __version__: str

__all__ = [
    "Client",
    "Comparison",
    "Conversion",
    "ConversionFailed",
    "Failure",
    "Job",
    "ModelkilnError",
    "Options",
    "Report",
    "ServiceUnreachable",
    "compare",
    "convert",
]

# Each is imported on first use, so that `modelkiln --help` stays quick.
_NAMES_BY_MODULE = {
    "contract.errors": ("Failure", "ModelkilnError"),
    "contract.job": ("Job",),
    "contract.options": ("Options",),
    "contract.report": ("Report",),
    "public.client": ("Client",),
    "public.comparison": ("Comparison", "compare"),
    "public.conversion": ("Conversion", "convert"),
    "public.errors": ("ConversionFailed", "ServiceUnreachable"),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    for module in (module for module, names in _NAMES_BY_MODULE.items() if name in names):
        return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
