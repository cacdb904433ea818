"""Give the translations to the torch.export exporter, as its custom translation table."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from onnxscript.function_libs.torch_lib.registration import default_registry
from torch.onnx._internal.exporter import _core

from modelkiln.conversion.sources.pytorch.analysis.program_reader import named_arguments
from modelkiln.conversion.sources.pytorch.translations.builder import (
    DTYPES,
    FOR_EXPORT,
    Builder,
    Sizes,
    Tensor,
    qualified,
)
from modelkiln.conversion.sources.pytorch.translations.division import floor_divide


def translation_table(opset: int) -> dict[Any, Callable[..., Any]]:
    # The exporter rounds a negative size towards zero, which spoils -(-size // 4).
    table: dict[Any, Callable[..., Any]] = {
        operator.floordiv: _function_for(torch.ops.aten.floor_divide.default, floor_divide, opset)
    }
    for key, translation in FOR_EXPORT.items():
        library, _, rest = qualified(key).partition("::")
        name, _, only = rest.partition(".")
        packet = getattr(getattr(torch.ops, library), name, None)
        for overload in (getattr(packet, each) for each in ([only] if only else packet.overloads() if packet else ())):
            if _is_functional_on_tensors(overload._schema):
                table[overload] = _function_for(overload, translation, opset)
    return table


def _is_functional_on_tensors(schema: torch.FunctionSchema) -> bool:
    has_tensors = any(isinstance(entry.type, torch.TensorType) for entry in (*schema.arguments, *schema.returns))
    return has_tensors and not schema.is_mutable


def _function_for(overload: Any, translation: Callable[..., Any], opset: int) -> Callable[..., Any]:
    def translate(*args: Any, **kwargs: Any) -> Any:
        builder = _ExportBuilder(overload, opset, args, kwargs)
        result = translation(builder, *map(builder.argument, named_arguments(overload._schema, args, kwargs).values()))
        return tuple(map(builder.result, result)) if isinstance(result, tuple) else builder.result(result)

    return translate


class _ExportBuilder(Builder):
    def __init__(self, overload: Any, opset: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._overload, self.opset, self._args, self._kwargs = overload, opset, args, kwargs
        self._operators = onnxscript.values.Opset("", opset)

    def argument(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [self.argument(element) for element in given]
        if not isinstance(given, ir.Value):
            return given
        sizes = None if given.shape is None else [size if isinstance(size, int) else None for size in given.shape]
        return Tensor(self, given, DTYPES.get(given.dtype), sizes)  # type: ignore[arg-type]

    def result(self, made: Any) -> Any:
        """A value of its own, since the exporter renames what it is given."""
        return self.node("Identity", [made.raw], {}) if isinstance(made, Tensor) else made

    def node(self, operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        return self._operators[operator](*inputs, **attributes)

    def top(self, x: Any, count: Any, axis: int, is_largest: bool) -> Any:
        return self.node("TopK", [x, count], {"axis": axis, "largest": int(is_largest)})

    def custom(
        self, domain: str, operator: str, inputs: Sequence[Tensor], attributes: Mapping[str, Any], sizes: Sizes | None
    ) -> Tensor:
        node = ir.node(operator, [each.raw for each in inputs], attributes, domain=domain, version=1)
        assert _core.current_tracer is not None
        _core.current_tracer.nodes.append(node)
        return Tensor(self, node.outputs[0], inputs[0].dtype, sizes)

    def literal(self, content: torch.Tensor) -> Any:
        return self.node("Constant", [], {"value": ir.tensor(content)})

    def stock(self, changed: Mapping[int, Any] | None = None) -> Any:
        assert not changed, "Only translations for TorchScript change arguments."
        return default_registry[self._overload.name()].overloads[0](*self._args, **self._kwargs)

    def dtype_for(self, code: int) -> torch.dtype:
        return DTYPES[ir.DataType(code)]

    def operand_of(self, tensor: Tensor, *operators: str) -> Tensor | None:
        node = tensor.raw.producer()
        return self.argument(node.inputs[0]) if node is not None and node.op_type in operators else None
