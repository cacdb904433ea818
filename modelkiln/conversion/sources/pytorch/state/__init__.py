"""Turn what a model keeps between calls into inputs and outputs of the exporter's copy."""
