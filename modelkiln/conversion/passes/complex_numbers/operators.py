"""What each operator computes from complex inputs, in terms of their parts."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.operators import constant
from modelkiln.conversion.passes.complex_numbers.fourier import fourier
from modelkiln.conversion.passes.complex_numbers.pairs import Pair, Writer, polar, product

# It takes a writer and the node's inputs, and gives the node's result or results. None means that it has no form.
Rule = Callable[..., Pair | ir.Value | Sequence[Pair] | None]

_MOST_MULTIPLICATIONS = 8
_LINEAR_IN_THE_FIRST = """
    AveragePool Cast CastLike Compress ConcatFromSequence CumSum DepthToSpace Expand Flatten Gather GatherElements
    GatherND GlobalAveragePool Identity Neg ReduceMean ReduceSum Reshape Resize ReverseSequence SequenceAt Slice
    SpaceToDepth Split SplitToSequence Squeeze Tile Transpose Trilu Unsqueeze
"""
_EVERY_INPUT, _DATA_AND_UPDATES = slice(None), slice(0, 3, 2)
# The inputs that hold data. An operator treats their real parts as it does their imaginary parts.
_LINEAR = {
    **dict.fromkeys(_LINEAR_IN_THE_FIRST.split(), slice(1)),
    **dict.fromkeys(("Add", "Concat", "Mean", "SequenceConstruct", "Sub", "Sum"), _EVERY_INPUT),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), _DATA_AND_UPDATES),
    "SequenceInsert": slice(2),
    "Where": slice(1, 3),
}


def repeated(op: Writer, inputs: Sequence[ir.Value | None], count: int = 1, **changed: Any) -> Sequence[ir.Value]:
    """The results of the writer's node on other inputs, with some attributes changed."""
    attributes: Mapping[str, Any] = {**op.place.attributes, **changed}
    node = ir.node(op.place.op_type, inputs, attributes, num_outputs=count, name=op.editor.new_name())
    for result in node.outputs:
        result.name = op.editor.new_name()
    op.place.prepend(node)
    return node.outputs


def _linear(op: Writer, *inputs: Pair | None) -> list[Pair] | None:
    node = op.place
    if node.attributes.get_string("reduction", "none") not in ("none", "add") or not op.dtype.is_floating_point():
        return None
    data = {at: pair for at in range(len(inputs))[_LINEAR[node.op_type]] if (pair := inputs[at])}
    changed = {"to": op.dtype} if node.op_type == "Cast" else {}
    real = [pair.real if pair else None for pair in inputs]
    operands = [real]
    if any(pair.imaginary is not None for pair in data.values()):
        operands.append([data[at].parts[1] if at in data else each for at, each in enumerate(real)])
    results = (repeated(op, each, len(node.outputs), **changed) for each in operands)
    return [Pair(op, *parts) for parts in zip(*results, strict=True)]


def _multiplied(op: Writer, *factors: Pair) -> Pair:
    return product(factors, lambda *parts: repeated(op, parts)[0])


def _layer(op: Writer, x: Pair, weights: Pair, bias: Pair | None = None) -> Pair:
    if bias is None:
        return _multiplied(op, x, weights)
    biases = iter(bias.parts)  # The first two terms are one of the real part and one of the imaginary part.
    return product([Pair(op, *x.parts), weights], lambda *parts: repeated(op, [*parts, next(biases, None)])[0])


def _filled(op: Writer, *shape: Pair) -> Pair:
    """A `Constant` or a `ConstantOfShape`."""
    content = op.place.attributes["value"].as_tensor().numpy()
    parts = (ir.tensor(np.array(part)) for part in (content.real, content.imag))
    return Pair(op, *(repeated(op, [each.real for each in shape], value=part)[0] for part in parts))


def _from_parts(op: Writer, real: Pair, imaginary: Pair | None = None) -> Pair:
    if imaginary is None:
        return real
    one, other = real.real, imaginary.real
    return Pair(op, op("Expand", one, op("Shape", other)), op("Expand", other, op("Shape", one)))


def _raised(op: Writer, base: Pair, exponent: Pair) -> Pair:
    known = constant(op.place.inputs[1])
    if known is not None and known.ndim == 0 and known.item() in range(1, _MOST_MULTIPLICATIONS + 1):
        return functools.reduce(operator.mul, [base] * int(known.real))
    exponent = exponent.each("Cast", to=op.dtype)
    real, imaginary = (base.log() * exponent).exp().parts
    is_zero, at_zero = op("Equal", base.magnitude(), 0), op("Pow", 0, exponent.real)  # Zero has no logarithm.
    return Pair(op, op("Where", is_zero, at_zero, real), op("Where", is_zero, 0, imaginary))


def _cosine(op: Writer, z: Pair) -> Pair:
    turned = z.times_i()
    return (turned.exp() + turned.each("Neg").exp()).each("Mul", 0.5)


def _sine(op: Writer, z: Pair) -> Pair:
    turned = z.times_i()
    return (turned.each("Neg").exp() + turned.exp().each("Neg")).times_i().each("Mul", 0.5)


def _sign(op: Writer, z: Pair) -> Pair:
    size = z.magnitude()
    return z.each("Div", op("Where", op("Equal", size, 0), 1, size))


def _equal(op: Writer, one: Pair, other: Pair) -> ir.Value:
    return op("And", *(op("Equal", *both) for both in zip(one.parts, other.parts, strict=True)))


def _of_either_part(op: Writer, z: Pair) -> ir.Value:
    return op("Or", *(repeated(op, [part])[0] for part in z.parts))


def _norm(op: Writer, z: Pair, axes: Pair | None = None) -> ir.Value:
    return repeated(op, [z.magnitude(), *([axes.real] if axes else [])])[0]


def _empty_sequence(op: Writer) -> Pair:
    return Pair(op, repeated(op, [], dtype=op.dtype)[0])


RULES: dict[str, Rule] = {
    **dict.fromkeys(_LINEAR, _linear),
    **dict.fromkeys(("Einsum", "MatMul", "Mul"), _multiplied),
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), _layer),
    **dict.fromkeys(("Constant", "ConstantOfShape"), _filled),
    **dict.fromkeys(("IsInf", "IsNaN"), _of_either_part),
    **dict.fromkeys(("ReduceL1", "ReduceL2"), _norm),
    **dict.fromkeys(("SequenceLength", "Shape", "Size"), lambda op, z: repeated(op, [z.real])[0]),
    "Abs": lambda _, z: z.magnitude(),
    "Angle": lambda _, z: z.angle(),
    "Complex": _from_parts,
    "Conj": lambda _, z: z.conjugate(),
    "Cos": _cosine,
    "Div": lambda _, one, other: one / other,
    "Equal": _equal,
    "Exp": lambda _, z: z.exp(),
    "Fourier": fourier,
    "Imag": lambda _, z: z.parts[1],
    "Log": lambda _, z: z.log(),
    "Pow": _raised,
    "Real": lambda _, z: z.real,
    "Reciprocal": lambda op, z: Pair(op, op("Identity", 1)) / z,
    "SequenceEmpty": _empty_sequence,
    "Sign": _sign,
    "Sin": _sine,
    "Sqrt": lambda op, z: polar(op, op("Sqrt", z.magnitude()), op("Mul", z.angle(), 0.5)),
}
