"""Passes over the ONNX graph, which every source shares."""
