"""What TorchScript and torch.export programs have in common."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.tensors import Array, Shapes
from modelkiln.conversion.sources.pytorch.analysis.dataflow import Dataflow
from modelkiln.conversion.sources.pytorch.analysis.training import Switches
from modelkiln.conversion.sources.pytorch.memory import Memory, Store
from modelkiln.conversion.sources.pytorch.quantised_kernels import QuantisedKernels

Weights = Mapping[str, torch.Tensor]


class Exportable(Protocol):
    """A graph that one of PyTorch's exporters takes."""

    inputs: list[TensorSpec]  # A shape or a type is missing where the file does not hold it.
    opset: int  # The oldest that its exporter writes well.

    def export(self, examples: Sequence[torch.Tensor], shapes: Shapes, opset: int) -> ir.Model: ...


class Program(Exportable, Store, Protocol):
    """A PyTorch model that has been opened. Its graph is the upload's until `resolve_flags` edits it."""

    example: list[torch.Tensor] | None  # The inputs that it was exported with.
    is_scripted: bool  # It holds its author's code, and not only the path that one call took.
    has_traced_code: bool  # Some of it is the record of one call, as all of it is unless it is scripted.
    has_training_flags: bool  # Some module of it was saved in training mode.
    kernels: QuantisedKernels | None  # Our answers to its quantised layers, once it is the reference.
    memory: Memory  # Its state, which `call` advances.

    def dataflow(self) -> Dataflow: ...

    def weights(self) -> Weights:
        """Its own parameters and buffers, by the names that a state_dict has for them."""

    def parameter_names(self) -> list[str]: ...

    def unused_parts(self) -> list[Edit]:
        """What its author declared, and the result will not have."""

    def size_limits(self) -> list[Edit]:
        """The conditions on its free sizes, which the result will not enforce."""

    def as_reference(self, is_eval: bool, switches: Switches) -> None:
        """Make its calls behave as in eval mode, without a change to its graph."""

    def resolve_flags(self, is_eval: bool) -> None:
        """Take the modules' `training` flags into the graph, either cleared or as saved."""

    def switch_off(self, switches: Switches) -> None:
        """Edit the calls in its graph that are wired for training."""

    def call(self, tensors: Sequence[torch.Tensor]) -> Any: ...

    def after_a_call(self, tensors: Sequence[torch.Tensor]) -> Dataflow:
        """Call it, and keep whatever the call stores."""

    def expose_state(self, forms: Mapping[str, Any], specs: Sequence[TensorSpec]) -> None:
        """Make it take the parts of these attributes after its inputs, and return their new values after its results.

        `specs` describes those parts. From then on it can only be exported.
        """


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_results(results: Any) -> dict[str, Array]:
    """A model's results as arrays: by their keys or fields, else as `output`, or `output_0`, `output_1`, …"""
    arrays: dict[str, Array] = {}
    for name, tensor in result_leaves(results):
        while name in arrays:  # As {"a_b": …, "a": {"b": …}} would have it.
            name += "_"
        tensor = tensor.dequantize() if tensor.is_quantized else tensor
        arrays[name] = np.asarray(tensor.detach().cpu()).copy()  # It may be a buffer, which the next call writes.
    return arrays


def result_leaves(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = vars(value)
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from result_leaves(inner, f"{name}_{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for number, inner in enumerate(value):
            yield from result_leaves(inner, f"{name or 'output'}_{number}" if len(value) > 1 else name)
    elif value is not None:
        yield name or "output", value if isinstance(value, torch.Tensor) else torch.as_tensor(value)
