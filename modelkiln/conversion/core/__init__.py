"""What every layer shares: tensors, signatures, runners, trials, and helpers for ONNX files and graphs."""
