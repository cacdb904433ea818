"""cuDNN's recurrent layers as ONNX's."""
