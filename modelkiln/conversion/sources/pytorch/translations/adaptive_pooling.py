"""Adaptive pooling at sizes that are known only at run time."""
