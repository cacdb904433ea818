"""What TorchScript and torch.export programs have in common."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
import torch

from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.tensors import Array, Shapes

# Operators that are told whether the model is training, and the name of that argument.
TRAINING_ARGUMENT = {
    **dict.fromkeys(("dropout", "dropout_", "feature_dropout", "feature_dropout_", "native_dropout"), "train"),
    **dict.fromkeys(("alpha_dropout", "alpha_dropout_", "feature_alpha_dropout", "feature_alpha_dropout_"), "train"),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), "train"),
    **dict.fromkeys(("batch_norm", "rrelu", "rrelu_"), "training"),
}
RANDOM = {"bernoulli", "multinomial", "normal", "rand", "rand_like", "randint", "randn", "randn_like", "randperm"}


class Program(Protocol):
    """A PyTorch model that has been opened and put in eval mode."""

    inputs: list[TensorSpec]  # A shape or a type is missing where the file does not hold it.
    operators: Counter[str]
    was_training: bool
    opset: int  # The oldest that its exporter writes well.

    def call(self, tensors: Sequence[torch.Tensor]) -> Any: ...

    def export(self, examples: Sequence[torch.Tensor], shapes: Shapes, opset: int) -> ir.Model: ...


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_results(results: Any) -> dict[str, Array]:
    """A model's results as arrays: by their keys or fields, else as `output`, or `output_0`, `output_1`, …"""
    return {name: np.asarray(tensor.detach().cpu()) for name, tensor in _leaves(results, "")}


def _leaves(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(inner, f"{name}_{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for number, inner in enumerate(value):
            yield from _leaves(inner, f"{name or 'output'}_{number}" if len(value) > 1 else name)
    elif value is not None:
        yield name or "output", torch.as_tensor(value)
