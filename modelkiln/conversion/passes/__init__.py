"""Rewrites of an ONNX model."""
