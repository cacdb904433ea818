"""Show that the ONNX model computes what the original computes."""
