"""Test a graph's scalar arithmetic, such as a dropout's scale or a moving average, on single numbers."""

import math
import operator
from collections.abc import Callable, Mapping

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import data_inputs
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import ADDS, DIVISIONS, GATES

# They change neither a number nor where it comes from.
SAME_VALUE = {"Cast", "ExpandDims", "ReadVariableOp", "Reshape", "Squeeze", *GATES}
ARITHMETIC: dict[str, Callable[..., float]] = {
    **dict.fromkeys(ADDS, operator.add),
    **dict.fromkeys(DIVISIONS, lambda a, b: a / b if b else math.nan),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Reciprocal": lambda a: 1 / a if a else math.nan,
    "Sub": operator.sub,
}
_SIZES = {"Prod", "Size"}
_MAX_DEPTH = 16


class Probe:
    """An evaluation in which each unknown tensor stands for an arbitrary number of its own, between 0 and 1.

    An identity that holds for such numbers holds for all, so it shows what a formula is without its inputs.
    """

    def __init__(self, graph: Graph, given: Mapping[str, float] | None = None) -> None:
        self._graph, self._values = graph, dict(given or {})

    def __call__(self, tensor: str, depth: int = 0) -> float:
        tensor = self._graph.origin(tensor, SAME_VALUE)
        if tensor not in self._values:
            self._values[tensor] = self._compute(tensor, depth)
        return self._values[tensor]

    def _compute(self, tensor: str, depth: int) -> float:
        node = self._graph.producer(tensor)
        if node.op in ARITHMETIC and depth < _MAX_DEPTH:
            return ARITHMETIC[node.op](*(self(name, depth + 1) for name in data_inputs(node)))
        if node.op == "ZerosLike":
            return 0
        if node.op == "Fill":
            return self(node.input[1], depth + 1)
        if node.op in _SIZES:
            return 1e6  # A count of values, large enough for n / (n - 1) to be 1.
        constant = self._graph.constant(tensor)
        if constant is not None and constant.size and constant.dtype != object and constant.min() == constant.max():
            return float(constant.flat[0])
        return 0.2 + 0.6 * ((len(self._values) + 1) * math.sqrt(2) % 1)
