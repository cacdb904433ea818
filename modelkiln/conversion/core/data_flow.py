"""Follow values through an ONNX model, into and out of its subgraphs."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from modelkiln.conversion.core.operators import bodies_of

_READS_ONLY_THE_SHAPE = {"Shape", "Size", "RandomNormalLike", "RandomUniformLike", "EyeLike"}


class DataFlow:
    """The dependencies between one model's tensors."""

    def __init__(self, model: ir.Model) -> None:
        self._owners = {body: node for node in model.graph.all_nodes() for body in bodies_of(node)}

    def downstream(self, sources: Iterable[ir.Value]) -> set[ir.Value]:
        """The sources, and every tensor whose values depend on theirs. Using only a shape does not count."""
        pending = list(sources)
        reached = set(pending)
        while pending:
            fresh = set(self._next(pending.pop())) - reached
            reached |= fresh
            pending += fresh
        return reached

    def loop_conditions(self) -> set[ir.Value]:
        """The tensors that say whether a loop goes on."""
        return {body.outputs[0] for body, node in self._owners.items() if node.op_type == "Loop"}

    def _next(self, value: ir.Value) -> Iterator[ir.Value]:
        for node, position in value.uses():
            if node.op_type not in _READS_ONLY_THE_SHAPE and (node.op_type, position) != ("CastLike", 1):
                yield from node.outputs
            for body in bodies_of(node):
                yield from body.inputs[position : position + 1]
        graph = value.graph
        if isinstance(graph, ir.Graph) and graph in self._owners and value.is_graph_output():
            node = self._owners[graph]
            yield from node.outputs
            # A loop's body takes the iteration's number first, and does not give it back.
            shift = int(node.op_type == "Loop")
            for position in (position for position, output in enumerate(graph.outputs) if output is value):
                yield from graph.inputs[position + shift : position + shift + 1]
