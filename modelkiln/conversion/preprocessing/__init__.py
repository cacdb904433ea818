"""Turn the caller's pictures, text, sounds and tables into a model's inputs."""
