"""Fourier transforms, complex tensors and audio front ends."""

CASES = []
