"""Our own ONNX forms of PyTorch operators, for both exporters, where theirs are wrong or missing."""

from modelkiln.conversion.sources.pytorch.translations import (  # noqa: F401  Importing them lists their translations.
    adaptive_pooling,
    arithmetic,
    detection,
    division,
    fourier,
    fused_attention,
    indexing,
    layers,
    quantisation,
    sorting,
    windows,
)
from modelkiln.conversion.sources.pytorch.translations.builder import Untranslatable
from modelkiln.conversion.sources.pytorch.translations.for_export import translation_table
from modelkiln.conversion.sources.pytorch.translations.for_torchscript import symbolics_registered

__all__ = ["Untranslatable", "symbolics_registered", "translation_table"]
