"""TFLite's fused and custom operators, which tf2onnx lacks."""
