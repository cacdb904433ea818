"""TensorRT: readiness, optimisation profiles, the build and its check, and the Triton repository."""
