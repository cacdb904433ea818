"""`triton.zip`: a model repository for Triton Inference Server."""
