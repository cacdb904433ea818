"""TensorRT: readiness, optimisation profiles, the build and its check."""
