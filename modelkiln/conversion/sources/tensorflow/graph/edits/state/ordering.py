"""Put the reads and writes of one variable in the order that the graph's edges give them, or refuse."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import pairwise

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import stateful_model
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Scope, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.variable_uses import Use


def in_order(
    scope: Scope, variable: str, uses: Sequence[Use], fetched: Collection[str]
) -> tuple[list[Use], dict[Use, int]]:
    """The writes from first to last, and for each read the number of writes before it.

    A reference variable is written in place, and its identities share its memory. So it is read when a node computes
    with it, and a `fetched` identity shows it as the run leaves it.
    """

    def inputs(name: str) -> Iterable[str]:
        return map(node_name, scope.nodes[name].input) if name in scope.nodes else ()

    @cache
    def before(name: str) -> set[str]:
        return reach(inputs(name), inputs)

    writes = sorted((use for use in uses if use.writes), key=lambda use: len(before(use.node)))
    for earlier, later in pairwise(writes):
        if earlier.node not in before(later.node):
            raise _unordered(variable, earlier.node, later.node)
    if scope.in_function:
        ends = map(node_name, [*scope.function.ret.values(), *scope.function.control_ret.values()])
        if writes and writes[-1].node not in reach(ends, inputs):
            raise _unordered(variable, writes[-1].node, "the end of its branch or loop")

    def writes_before(read: Use) -> int:
        done = [write.node for write in writes if write.node in before(read.moments[0])]
        for write in (scope.nodes[write.node] for write in writes):
            if write.name in done:
                # A value of another shape gets new memory, which an earlier identity does not see.
                may_move = write.op == "Assign" and not write.attr["validate_shape"].b
                moments = [read.snapshot] if may_move and read.snapshot else read.moments
                is_ordered = all(write.name in before(moment) for moment in moments)
            else:
                is_an_end = read.node in fetched and scope.nodes[read.node].op == "Identity"
                is_same_node = read.node == write.name and write.op.startswith(("Assign", "Scatter"))
                is_ordered = is_same_node or (not is_an_end and before(write.name).issuperset(read.moments))
            if not is_ordered:
                raise _unordered(variable, read.node, write.name)
        return len(done)

    return writes, {use: writes_before(use) for use in uses if not use.writes}


def _unordered(variable: str, one: str, other: str) -> ModelkilnError:
    return stateful_model(
        [variable],
        f"The graph does not say which comes first, {one} or {other}, so TensorFlow may run them in either order.",
        "Order them with tf.control_dependencies, or build the model in a tf.function, and save it again.",
    )
