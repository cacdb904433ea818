"""Prove that loops write their `TensorArray`s from the first element to the last.

tf2onnx takes that for granted: it stacks what each turn writes, whatever the index and the array's size.
"""

from collections.abc import Callable, Iterator
from typing import Any

from modelkiln.conversion.sources.tensorflow.graph.structure.bodies import with_bodies
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import ADDS, GATES, WHILES

_OTHER_WRITES = {"TensorListPushBack", "TensorListResize", "TensorListScatterIntoExistingList"}


def are_written_in_order(graph: Graph) -> bool:
    """Whether each write has its loop's count for an index, and each such loop runs to the end of the array."""
    main, *bodies = with_bodies(graph)
    functions = dict(zip(graph.reached(graph), bodies, strict=True))
    loops = (_NewLoop(scope, node, functions) for scope in (main, *bodies) for node in scope if node.op in WHILES)
    proven = sum(loop.count_orderly_writes() for loop in loops)
    proven += sum(_is_an_orderly_old_write(graph, node) for node in graph if node.op == "TensorArrayWriteV3")
    writes = ("TensorListSetItem", "TensorArrayWriteV3", *_OTHER_WRITES)
    return proven == sum(node.op in writes for scope in (main, *bodies) for node in scope)


class _NewLoop:
    """A `While` node, whose variables are known by their positions."""

    def __init__(self, scope: Graph, node: Node, functions: dict[str, Graph]) -> None:
        self._scope, self._starts = scope, data_inputs(node)
        self._body, self._test = (functions[node.attr[name].func.name] for name in ("body", "cond"))
        self._results, (self._verdict,) = (
            _results(scope.functions[node.attr[name].func.name]) for name in ("body", "cond")
        )

    def count_orderly_writes(self) -> int:
        return sum(self._is_orderly(node) for node in self._body if node.op == "TensorListSetItem")

    def _is_orderly(self, write: Node) -> bool:
        array = _argument(self._body, write.input[0])
        if array is None or not self._is_a_count(_argument(self._body, write.input[1])):
            return False
        maker = self._scope.producer(self._scope.origin(self._starts[array]))
        if maker.op != "TensorListReserve":
            return False
        size = maker.input[1]
        return bool(self._scope.constant(size) == 0) or all(
            test.op == "Less" and self._is_a_count(_argument(self._test, test.input[0])) and self._reaches(test, size)
            for test in _conjuncts(self._test, self._verdict)
        )

    def _is_a_count(self, position: int | None) -> bool:
        return (
            position is not None
            and bool(self._scope.constant(self._starts[position]) == 0)
            and _adds_one(self._body, self._results[position], lambda each: _argument(self._body, each) == position)
        )

    def _reaches(self, test: Node, size: str) -> bool:
        position = _argument(self._test, test.input[1])
        if position is None:
            limit, known = self._test.constant(test.input[1]), self._scope.constant(size)
            return limit is not None and known is not None and bool(limit >= known)
        is_unchanged = _argument(self._body, self._results[position]) == position
        return is_unchanged and _is_at_least(self._scope, self._starts[position], size)


def _results(function: Any) -> list[str]:
    return [node_name(function.ret[result.name]) for result in function.signature.output_arg]


def _argument(body: Graph, tensor: str) -> int | None:
    """The position of the argument that a tensor of a function is. The arguments are its first nodes."""
    node = body.producer(body.origin(tensor))
    return list(body.nodes).index(node.name) if node.op == "Placeholder" else None


def _is_an_orderly_old_write(graph: Graph, write: Node) -> bool:
    def source(tensor: str) -> Node:
        return graph.producer(graph.origin(tensor, GATES))

    def is_a_count(tensor: str) -> bool:
        merge = source(tensor)
        if not graph.is_loop_merge(merge):
            return False
        start, step = data_inputs(merge)
        return bool(graph.constant(source(start).name) == 0) and _adds_one(
            graph, graph.producer(step).input[0], lambda each: source(each) is merge
        )

    maker, gate = source(write.input[0]), graph.producer(graph.origin(write.input[1]))
    if maker.op != "TensorArrayV3" or gate.op != "Switch" or not is_a_count(gate.name):
        return False
    size, condition = maker.input[0], graph.producer(gate.input[1])
    return condition.op == "LoopCond" and (
        bool(graph.constant(size) == 0)
        or all(
            test.op == "Less" and is_a_count(test.input[0]) and _is_at_least(graph, test.input[1], size)
            for test in _conjuncts(graph, condition.input[0])
        )
    )


def _conjuncts(graph: Graph, tensor: str) -> Iterator[Node]:
    node = graph.producer(graph.origin(tensor))
    if node.op != "LogicalAnd":
        yield node
        return
    for operand in data_inputs(node):
        yield from _conjuncts(graph, operand)


def _adds_one(graph: Graph, tensor: str, is_the_count: Callable[[str], bool]) -> bool:
    node = graph.producer(graph.origin(tensor))
    operands = data_inputs(node)
    return node.op in ADDS and any(
        is_the_count(count) and graph.constant(step) == 1 for count, step in (operands, operands[::-1])
    )


def _is_at_least(graph: Graph, limit: str, size: str) -> bool:
    limit, size = (graph.origin(each, {"Enter"}) for each in (limit, size))
    node, known_limit, known_size = graph.producer(limit), graph.constant(limit), graph.constant(size)
    if known_limit is not None and known_size is not None:
        return bool(known_limit >= known_size)
    if _are_equal(graph, limit, size):
        return True
    operands = (_is_at_least(graph, each, size) for each in data_inputs(node))
    return all(operands) if node.op == "Minimum" else node.op == "Maximum" and any(operands)


def _are_equal(graph: Graph, first: str, second: str) -> bool:
    """Whether two tensors are one, or are read in the same way from the same shape."""
    first, second = graph.origin(first), graph.origin(second)
    one, other = graph.producer(first), graph.producer(second)
    if first == second or one.op != other.op or one.op not in ("Const", "Shape", "StridedSlice"):
        return first == second
    operands = zip(data_inputs(one), data_inputs(other), strict=True)
    return one.attr == other.attr and all(_are_equal(graph, *pair) for pair in operands)
