"""Fourier transforms and their windows, in forms that TensorRT takes."""
