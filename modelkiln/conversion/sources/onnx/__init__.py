"""ONNX as a source: the upload in ONNX Runtime is the original."""
