"""Everything that touches tf2onnx."""
