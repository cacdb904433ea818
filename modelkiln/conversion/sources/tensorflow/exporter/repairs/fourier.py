"""Fourier transforms, in forms that TensorRT takes."""
