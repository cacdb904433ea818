"""Ranks and sizes that are known only at run time, and quantising operators."""

CASES = []
