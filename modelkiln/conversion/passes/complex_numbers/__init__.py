"""Compute with complex tensors as pairs of real ones, since neither ONNX Runtime nor TensorRT has complex arithmetic.

An exporter converts a complex tensor as if it were a real one of the same shape. Where complex numbers begin, end or
are transformed, it writes one of these operators of `DOMAIN`, whose attribute `dtype` is the type of a part:

    Complex(real, imaginary?)           The parts are broadcast to one shape.
    Real, Imag, Abs, Angle, Conj        Elementwise.
    Fourier(signal, length?)            A transform along one axis. `fourier.py` has its attributes.

Whatever is computed from a complex tensor is complex too, and a `Cast` changes only the type of its parts.
"""

from modelkiln.conversion.passes.complex_numbers.finding import DOMAIN
from modelkiln.conversion.passes.complex_numbers.lowering import ComplexToRealPass

__all__ = ["DOMAIN", "ComplexToRealPass"]
