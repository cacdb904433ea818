"""TensorFlow Lite: LiteRT runs the original, and tf2onnx exports it."""
