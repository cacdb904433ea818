"""A sample of the other families' graphs, written as TensorFlow.js graph models."""

from dataclasses import replace

from tests.sweep import arithmetic, control_flow, indexing, windows

_GRAPHS = [*windows.CASES[::12], *arithmetic.CASES[::12], *indexing.CASES[::6], *control_flow.CASES[::3]]
# TensorFlow.js has no wider types than these, so it also lacks the float64 that dividing integers gives.
_TYPES = ("bool", "float32", "int32")
CASES = [
    replace(case, name=f"tfjs-{case.name}", saved_as="tfjs")
    for case in _GRAPHS
    if not case.keras and case.name != "truediv-int" and all(spec.dtype in _TYPES for spec in case.inputs)
]
