"""Adaptive pooling at free sizes."""

CASES = []
