"""Lookup tables, encodings and feature columns."""

CASES = []
