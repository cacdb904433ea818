"""Give the translations to the TorchScript exporter, as symbolic functions."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType
from torch.onnx._internal.torchscript_exporter.registration import registry

from modelkiln.conversion.sources.pytorch.translations.builder import (
    FOR_TORCHSCRIPT,
    Builder,
    Sizes,
    Tensor,
    Unknown,
    qualified,
)


@contextlib.contextmanager
def symbolics_registered(opset: int) -> Iterator[None]:
    # The exporter imports these only once it runs. Until then, the stock translations would be those of opset 9.
    for version in range(9, opset + 1):
        importlib.import_module(f"torch.onnx._internal.torchscript_exporter.symbolic_opset{version}")
    with contextlib.ExitStack() as stack:
        for operator, translation in FOR_TORCHSCRIPT.items():
            name = qualified(operator.removesuffix("_"))  # The exporter looks `__rshift__` up as if it were in place.
            group = registry.get_function_group(name)
            registry.register(name, opset, functools.partial(_symbolic, translation, group and group.get(opset)), True)
            stack.callback(registry.unregister, name, opset)
        yield


def _symbolic(translation: Callable[..., Any], stock: Any, context: Any, *inputs: Any) -> Any:
    builder = _ScriptBuilder(context, stock, inputs)
    try:
        result = translation(builder, *map(builder.argument, inputs, context.original_node.inputs()))
    except Unknown:
        result = builder.stock()
    return tuple(map(_raw, result)) if isinstance(result, tuple | list) else _raw(result)


def _raw(result: Any) -> Any:
    return result.raw if isinstance(result, Tensor) else result


class _ScriptBuilder(Builder):
    def __init__(self, context: Any, stock: Any, inputs: Sequence[Any]) -> None:
        self._context, self._stock, self._inputs, self.opset = context, stock, inputs, context.opset

    def argument(self, value: Any, original: Any = None) -> Any:
        """A translation's argument. The exporter has made tensors of all numbers and of constant lists."""
        node = value.node()
        if node.mustBeNone():
            return None
        if node.kind() == "prim::ListConstruct":
            return [self.argument(element) for element in node.inputs()]
        if node.kind() == "onnx::Constant" and node.hasAttribute("value"):
            if node.kindOf("value") == "s":
                return node.s("value")
            is_a_list = original is not None and isinstance(original.type(), torch.ListType)
            if is_a_list and original.toIValue() is not None:  # The exporter's copy is rounded to float32.
                return list(original.toIValue())
            if is_a_list or not node.t("value").dim():
                return node.t("value").tolist()
        return self._tensor(value)

    def _tensor(self, value: Any) -> Tensor:
        kind = value.type()
        if not isinstance(kind, torch.TensorType):
            return Tensor(self, value, None)
        return Tensor(self, value, kind.dtype(), kind.varyingSizes())

    def node(self, operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        named = {f"{name}_{_letter_for(content)}": content for name, content in attributes.items()}
        return self._context.op(operator, *(self._none() if each is None else each for each in inputs), **named)

    def top(self, x: Any, count: Any, axis: int, is_largest: bool) -> Any:
        return self._context.op("TopK", x, count, axis_i=axis, largest_i=int(is_largest), outputs=2)

    def _none(self) -> Any:
        value = self._context.op("prim::Constant")
        value.setType(torch._C.OptionalType.ofTensor())
        return value

    def literal(self, content: torch.Tensor) -> Any:
        return self._context.op("Constant", value_t=content)

    def stock(self, changed: Mapping[int, Any] | None = None) -> Any:
        if self._stock is None:
            self.refuse("the exporter has lost the type or the rank of its input")
        inputs = list(self._inputs)
        for position, new in (changed or {}).items():
            inputs[position] = self._value(new)
        result = self._stock(self._context, *inputs)
        return self._tensor(result) if isinstance(result, torch.Value) else result

    def _value(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return self._context.op("prim::ListConstruct", *map(self._value, argument))
        if argument is None:
            return self._none()
        return argument.raw if isinstance(argument, Tensor) else self.literal(torch.tensor(argument))

    def dtype_for(self, code: int) -> torch.dtype:
        return JitScalarType(code).dtype()

    def operand_of(self, tensor: Tensor, *operators: str) -> Tensor | None:
        node = tensor.raw.node()
        return self._tensor(node.inputsAt(0)) if node.kind().removeprefix("onnx::") in operators else None

    def custom(
        self, domain: str, operator: str, inputs: Sequence[Tensor], attributes: Mapping[str, Any], sizes: Sizes | None
    ) -> Tensor:
        result = self.node(f"{domain}::{operator}", [each.raw for each in inputs], attributes)
        kind = torch.TensorType.get().with_dtype(inputs[0].dtype)
        result.setType(kind if sizes is None else kind.with_sizes(list(sizes)))
        # Until it has looked at the node again, the exporter trusts no size that follows from these.
        torch._C._jit_pass_onnx_node_shape_type_inference(result.node(), self._context.params_dict, self.opset)
        return self._tensor(result)

    def inferred(self, tensor: Tensor) -> Tensor:
        return Tensor(self, tensor.raw, tensor.known_dtype, self._tensor(tensor.raw).known_sizes)

    def with_rank(self, tensor: Tensor, rank: int) -> Tensor:
        if (kind := tensor.raw.type()).dim() is None:
            tensor.raw.setType(kind.with_sizes([None] * rank))
        return tensor


def _letter_for(content: Any) -> str:
    first = content[0] if isinstance(content, list | tuple) else content
    return "s" if isinstance(first, str) else "f" if isinstance(first, float) else "i"
