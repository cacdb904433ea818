"""All settings of the TensorFlow sweep, by family and by name."""

from importlib import import_module

_NAMES = """
    windows arithmetic indexing detection edge_values control_flow keras_layers
    arrays audio cudnn encodings feature_columns quantising run_time tables tfjs
"""
FAMILIES = {name: import_module(f"tests.sweep.{name}").CASES for name in _NAMES.split()}
CASES = {case.name: case for cases in FAMILIES.values() for case in cases}
assert len(CASES) == sum(map(len, FAMILIES.values())), "two cases share a name"
