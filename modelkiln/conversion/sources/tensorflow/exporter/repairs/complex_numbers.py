"""Where complex tensors begin and end. `ComplexToRealPass` gives these operators and all between them a real form."""

from typing import Any

import numpy as np
import onnx

from modelkiln.conversion.passes.complex_numbers import DOMAIN
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Repair, Site, repairs

_ELEMENTWISE = {
    **{name: name for name in ("Angle", "Complex", "Conj", "Imag", "Real")},
    "ComplexAbs": "Abs",
    "TFL_COMPLEX_ABS": "Abs",
    "TFL_IMAG": "Imag",
    "TFL_REAL": "Real",
}
_REAL_RESULTS = ("Abs", "Angle", "Imag", "Real")


def complex_op(site: Site, operator: str, *inputs: str, **attributes: Any) -> str:
    """Add one of the operators that `ComplexToRealPass` takes, and return its result."""
    part = np.finfo(site.dtype(inputs[0])).dtype
    result = part if operator in _REAL_RESULTS else np.result_type(part, np.complex64)
    part_type, result_type = map(onnx.helper.np_dtype_to_tensor_dtype, (part, result))
    known = {"shapes": [None], "dtypes": [result_type], "op_name_scope": site.node.name}
    node = site.graph.make_node(operator, list(inputs), attributes | {"dtype": part_type}, domain=DOMAIN, **known)
    return str(node.output[0])


def repair_for(site: Site) -> Repair | None:
    """The handler that a node needs in place of its usual one, because its input is complex."""
    return _ON_COMPLEX[site.operator] if site.operator in _ON_COMPLEX and _is_complex(site, site.inputs[0]) else None


def _is_complex(site: Site, tensor: str) -> bool:
    return site.graph.get_dtype(tensor) in (onnx.TensorProto.COMPLEX64, onnx.TensorProto.COMPLEX128)


@repairs(*_ELEMENTWISE)
def elementwise(site: Site) -> None:
    site.becomes(complex_op(site, _ELEMENTWISE[site.operator], *site.inputs))


@repairs("ConjugateTranspose")
def conjugate_transpose(site: Site) -> None:
    values, order = site.inputs
    values = complex_op(site, "Conj", values) if _is_complex(site, values) else values
    site.becomes(site.op("Transpose", values, perm=site.required_constant(order).tolist()))


def _cast(site: Site) -> None:
    """Convert a cast. One to real numbers keeps the real part."""
    if not _is_complex(site, site.node.output[0]):
        site.replace_input(0, complex_op(site, "Real", site.inputs[0]))
    site.as_stock()


def _batched_product(site: Site) -> None:
    """Convert a product of stacked matrices. tf2onnx refuses an adjoint."""
    for position, (adjoint, transposed) in enumerate([("adj_x", "transpose_a"), ("adj_y", "transpose_b")]):
        if site.attribute(adjoint):
            conjugate = complex_op(site, "Conj", site.inputs[position])
            site.graph.copy_shape(site.inputs[position], conjugate)
            site.replace_input(position, conjugate)
            site.node.set_attr(adjoint, 0)
            site.node.set_attr(transposed, 1)
    site.as_stock()


def _without_a_cast(site: Site) -> None:
    """Convert an operator whose input tf2onnx would first cast to a real type."""
    result = site.op(site.operator.removeprefix("Not"), *site.inputs)
    site.becomes(site.op("Not", result) if site.operator == "NotEqual" else result)


_ON_COMPLEX: dict[str, Repair] = {
    "Cast": _cast,
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _batched_product),
    **dict.fromkeys(("Equal", "Log", "NotEqual"), _without_a_cast),
}
