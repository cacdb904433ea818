"""The real-valued twins of operators, and what else each call needs once complex types are hidden."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.sources.pytorch.translations.builder import FOR_EXPORT
from modelkiln.conversion.sources.pytorch.translations.fourier.parts import TWINS

OPERATORS = {key.removeprefix(f"{TWINS}::") for key in FOR_EXPORT if key.startswith(f"{TWINS}::")}
_TAKES_ONLY_COMPLEX = {"_conj", "_fft_c2c", "_fft_c2r", "imag", "istft", "view_as_real", "view_as_real_copy"}
_CASTS = {"_to_copy", "convert_element_type", "to", "type_as"}
_NORMS = {"frobenius_norm", "linalg_norm", "linalg_vector_norm", "norm"}
# Their translations for real numbers would run, and leave out a conjugate or an imaginary part.
_WITHOUT_A_FORM = {
    *("corrcoef", "cov", "linalg_vecdot", "std", "std_mean", "var", "var_mean", "vdot"),
    *("rand", "rand_like", "randn", "randn_like"),
}

_library = torch.library.Library(TWINS, "FRAGMENT")  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Changes:
    """What is done to one call, beside making its complex numbers and types real."""

    has_a_twin: bool = False
    arguments: Mapping[str, Any] = field(default_factory=dict)  # Defaults that depended on a complex type.
    first_input: Any = None  # An operator to apply to it.
    makes_complex: bool = False  # Its result is to get an imaginary part of zeros.


def changes_to(operator: str, arguments: Mapping[str, Any], takes_complex: list[bool], gives_complex: bool) -> Changes:
    """`takes_complex` has an entry for each of the call's tensors."""
    is_first_complex = bool(takes_complex) and takes_complex[0]
    if operator in _WITHOUT_A_FORM and (is_first_complex or gives_complex):
        raise ExportError(
            "unsupported_op",
            f"aten::{operator} of complex numbers cannot be converted to ONNX.",
            "Write that step in terms of the real and the imaginary part, and save the model again.",
            operators={f"aten::{operator}": []},
        )
    if operator == "stft" and any(takes_complex):
        defaults = {"onesided": False, "return_complex": True}
        return Changes(True, {name: value for name, value in defaults.items() if arguments[name] is None})
    if operator in OPERATORS:
        return Changes(has_a_twin=True)
    if is_first_complex and operator in _NORMS:
        return Changes(first_input=torch.ops.aten.abs.default)
    if is_first_complex and operator in _CASTS and not gives_complex:
        return Changes(first_input=twin_of(torch.ops.aten.real.default))
    is_asked_for = operator in _CASTS or "dtype" in arguments
    return Changes(makes_complex=gives_complex and is_asked_for and not any(takes_complex[:1]))


@functools.cache
def twin_of(overload: Any) -> Any:
    """An operator with the same arguments, whose result is a real tensor of the same shape. Its values mean nothing."""
    name = overload._schema.name.partition("::")[2]

    def run(first: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = overload(torch.complex(first, first) if name in _TAKES_ONLY_COMPLEX else first, *args, **kwargs)
        return torch.clone(result.real)

    return _define(re.sub(r"^aten::|(?<=Tensor)\(a\)", "", str(overload._schema)), run)  # Its result is never a view.


def _define(schema: str, run: Callable[..., torch.Tensor]) -> Any:
    # As if it were random, so that no optimiser folds a call on constants into its meaningless values.
    full_name = _library.define(schema, tags=[torch.Tag.nondeterministic_seeded])  # type: ignore[no-untyped-call]
    _library.impl(full_name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"{TWINS}::{full_name}", run, lib=_library)
    name, _, overload = full_name.partition(".")
    return getattr(getattr(getattr(torch.ops, TWINS), name), overload or "default")


# In TorchScript, a twin's first input goes through this. It states the rank, which the exporter may have lost. And
# since the tag counts only within aten there, it takes random numbers, which it ignores, so as to be no constant.
OPAQUE = _define("opaque(Tensor self, int? rank, Tensor noise) -> Tensor", lambda x, *_: x.clone())
