"""A sweep of Hugging Face architectures, each with a tiny random configuration."""
