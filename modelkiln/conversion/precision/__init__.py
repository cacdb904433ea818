"""fp16, bf16 and int8, made in the ONNX graph, which is where TensorRT 11 reads them."""
