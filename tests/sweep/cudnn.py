"""Recurrent layers as they are saved on a GPU."""

CASES = []
