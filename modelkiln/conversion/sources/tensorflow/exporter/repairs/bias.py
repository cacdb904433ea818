"""tf2onnx's optimiser takes any constant that is added to a convolution for its bias.

It crashes on a scalar, and folds in a vector that runs along the rows or columns as if it ran along the channels.
"""

from collections.abc import Callable
from typing import Any

AddHandler = Callable[[Any, Any, Any], bool]


def only_along_channels(fold_bias: AddHandler) -> AddHandler:
    def handle(optimiser: Any, transpose: Any, addition: Any) -> bool:
        addend = addition.inputs[1]
        values = addend.get_tensor_value(as_list=False) if addend.is_const() else None
        if values is not None and values.shape[-1:] != (values.size,):
            return bool(optimiser._handle_node_having_branches(transpose, addition))
        return fold_bias(optimiser, transpose, addition)

    return handle
