"""The base of the passes that look at each node of one kind.

onnxscript's pattern rewriter could express them, but most of each is a condition on constants that would stay our
code, and onnxscript comes only with the `torch` extra.
"""

from abc import abstractmethod
from collections.abc import Collection

import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor


class NodeRewritePass(ir.passes.InPlacePass):
    """A pass that offers each node with one of its `operators` to `rewrite`."""

    operators: Collection[str]
    enters_subgraphs = False

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        nodes = model.graph.all_nodes() if self.enters_subgraphs else model.graph
        matches = [node for node in nodes if node.op_type in self.operators]
        if not matches:
            return ir.passes.PassResult(model, modified=False)
        editor = GraphEditor(model, "rewrite")
        return ir.passes.PassResult(model, modified=sum(self.rewrite(node, editor) for node in matches) > 0)

    @abstractmethod
    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        """Change the node if the pass applies to it, and say whether it did."""


def sole_producer(value: ir.Value | None, operator: str) -> ir.Node | None:
    """The node that makes `value`, if it is of this kind and serves nothing else."""
    node = value.producer() if value is not None and len(value.uses()) == 1 and not value.is_graph_output() else None
    return node if node is not None and node.op_type == operator else None
