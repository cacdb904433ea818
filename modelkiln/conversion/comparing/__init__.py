"""`modelkiln compare`: the check of an ONNX model that was made elsewhere."""
