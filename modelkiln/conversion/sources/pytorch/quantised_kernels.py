"""The reference for quantised layers whose kernels do what an ONNX model does not.

A dynamic layer rounds its activations by the range of each batch, and is answered in float. A static layer's sums of
eight-bit products saturate on x86 processors without VNNI, and are then answered exactly. Either is shown to be the
only cause of a difference: the kernel must agree with the answer on an input that needs no rounding, or is too small
to saturate.
"""

import copy
import functools
import re
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch.nn import functional

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.sources.pytorch.analysis.dataflow import Dataflow
from modelkiln.conversion.sources.pytorch.operator_mode import Answer, Arguments, OperatorMode, call_with

_DYNAMIC = re.compile(r"quantized::linear(_relu)?_dynamic")
_RECURRENT = re.compile(r"quantized_(lstm|gru)|quantized::quantized_\w+_cell_dynamic")
_STATIC = re.compile(r"quantized::(linear|conv(_transpose)?\dd)(_relu)?")
_TOLERANCE = 1e-4  # Of a layer's largest result.


class QuantisedKernels(OperatorMode):  # type: ignore[no-untyped-call]
    """The answers for one graph. It has no `forms` if the graph needs none."""

    def __init__(self, flow: Dataflow) -> None:
        names = sorted({call.name for call in flow.graph.all_calls()})
        self._rounding: dict[str, Answer] = {name: self._in_float for name in names if _DYNAMIC.fullmatch(name)}
        self._rounding |= {name: self._recurrent for name in names if _RECURRENT.fullmatch(name)}
        self._saturating = {name: self._exact for name in names if _STATIC.fullmatch(name) and _products_saturate()}
        super().__init__(self._rounding | self._saturating)
        # By the hash of the packed weights, which are kept so that no others get it.
        self._unpacked: dict[int, tuple[Any, torch.Tensor, torch.Tensor | None]] = {}
        self._proved: set[int] = set()

    def with_rounding(self) -> Self | None:
        """The answers that leave dynamic layers as the file has them, if it has any."""
        rest = copy.copy(self)
        rest.forms = self._saturating
        return rest if self._rounding else None

    def edits(self) -> Iterator[Edit]:
        if self._rounding:
            summary = (
                "The result computes in float32 with the file's quantised weights, and was checked against PyTorch "
                f"doing the same. The file itself also rounds activations, in {listed(self._rounding)}, so its "
                "results differ a little."
            )
            evidence = "On activations that need no rounding, each linear kernel agrees with float32."
            yield Edit.inferred("quantisation", summary, evidence, self._rounding).on_both_sides()
        if self._saturating:
            summary = (
                f"The check computed {listed(self._saturating)} exactly, as a processor with VNNI does and as the "
                "result does. PyTorch's eight-bit kernels saturate on this one."
            )
            evidence = "On activations of seven bits, which cannot saturate, each kernel agrees to within a step."
            yield Edit.inferred("quantisation", summary, evidence, self._saturating).on_both_sides()

    def _in_float(self, operator: Any, arguments: Arguments) -> Any:
        (name, x), (_, packed), *_ = arguments.items()
        if hash(packed) not in self._proved:
            flags = torch.randint(2, x.shape, generator=torch.Generator().manual_seed(0)).float()
            own = call_with(operator, arguments | {name: flags, "reduce_range": True})
            ours = self._layer(operator, flags, packed)
            self._prove(packed, torch.allclose(own, ours, rtol=0, atol=_TOLERANCE * float(ours.abs().max())), operator)
        return self._layer(operator, x, packed)

    def _exact(self, operator: Any, arguments: Arguments) -> Any:
        (name, x), (_, packed), *_, (_, scale), (_, zero) = arguments.items()

        def answer(given: torch.Tensor) -> torch.Tensor:
            return torch.quantize_per_tensor(self._layer(operator, given.dequantize(), packed), scale, zero, x.dtype)

        if hash(packed) not in self._proved:
            steps = torch.randint(128, x.shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
            # A quarter of the usual spread keeps most results within their range.
            small = torch._make_per_tensor_quantized_tensor(steps, x.q_scale() / 2, 64)
            own = call_with(operator, arguments | {name: small})
            self._prove(packed, bool(((own.int_repr().int() - answer(small).int_repr()).abs() <= 1).all()), operator)
        return answer(x)

    def _layer(self, operator: Any, x: torch.Tensor, packed: Any) -> torch.Tensor:
        name, (weight, bias) = operator._opname, self._weights(packed)
        if name.startswith("linear"):
            result = functional.linear(x, weight, bias)
        else:
            is_lifted = x.dim() < weight.dim()  # The kernels compute along one axis as along two.
            settings = packed.stride(), packed.padding(), packed.dilation(), packed.transpose(), packed.output_padding()
            result = torch.convolution(x.unsqueeze(2) if is_lifted else x, weight, bias, *settings, packed.groups())
            result = result.squeeze(2) if is_lifted else result
        return result.relu() if "_relu" in name else result

    def _recurrent(self, operator: Any, arguments: Arguments) -> Any:
        def parameters(products: list[Any]) -> list[Any]:
            (from_input, input_bias), (from_state, state_bias) = map(self._weights, products)
            return [from_input, from_state, input_bias, state_bias]

        packet = getattr(torch.ops.aten, operator._opname.removeprefix("quantized_").removesuffix("_dynamic"))
        function = getattr(packet, operator._overloadname)
        if "params" not in arguments:
            return function(arguments["input"], arguments["hx"], *parameters([arguments["w_ih"], arguments["w_hh"]]))
        weights = [tensor for cell in arguments["params"] for tensor in parameters(cell.__getstate__()[0][-1])]
        given = arguments | {"params": weights}
        return function(*(given[entry.name] for entry in operator._schema.arguments if not entry.kwarg_only))

    def _weights(self, packed: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        if hash(packed) not in self._unpacked:
            weight, bias = packed.unpack()
            self._unpacked[hash(packed)] = packed, weight.dequantize(), bias
        return self._unpacked[hash(packed)][1:]

    def _prove(self, packed: Any, agrees: bool, operator: Any) -> None:
        if not agrees:
            name = operator._schema.name
            message = f"PyTorch's results for {name} do not follow from its weights, so a conversion cannot be checked."
            hint = "Upload the model as it was before it was quantised."
            raise ModelkilnError("unsupported_op", message, hint, operators={name: []})
        self._proved.add(hash(packed))


@functools.cache
def _products_saturate() -> bool:
    """Whether this processor's kernels get a sum of the largest products wrong."""
    x = torch.quantize_per_tensor(torch.full([1, 64], 255.0), 1.0, 0, torch.quint8)
    weight = torch.quantize_per_tensor(torch.full([16, 64], 127.0), 1.0, 0, torch.qint8)
    result = torch.ops.quantized.linear(x, torch.ops.quantized.linear_prepack(weight, None), 255.0 * 127, 0)
    return bool((result.int_repr() != 64).any())
