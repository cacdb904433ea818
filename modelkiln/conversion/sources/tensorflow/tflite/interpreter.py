"""Open a model in LiteRT."""

from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import Interpreter, OpResolverType


def open_interpreter(model: Path | bytes, *, keeps_intermediates: bool = False) -> Any:
    """An interpreter with the built-in kernels, which round as the format's specification says. XNNPACK's do not."""
    source = {"model_path": str(model)} if isinstance(model, Path) else {"model_content": model}
    return Interpreter(
        **source,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=keeps_intermediates,
    )
