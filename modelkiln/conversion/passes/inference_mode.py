"""Put a model that was exported in training mode into inference mode."""

import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import set_inputs
from modelkiln.conversion.core.operators import computed_from, is_random, label

_LOSSES = {"SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"}
_TRAINING_DOMAINS = {"ai.onnx.training", "ai.onnx.preview.training"}


class InferenceModePass(ir.passes.InPlacePass):
    """Switch dropout off, make batch norm use its running statistics, and drop the outputs that serve training."""

    def __init__(self, *, keep_outputs: bool) -> None:
        self._keep_outputs = keep_outputs
        # Once it has run: what it changed.
        self.dropouts: list[str] = []
        self.batch_norms: list[str] = []
        self.dropped_outputs: list[str] = []

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        nodes = list(model.graph.all_nodes())
        for node in (node for node in nodes if node.op_type == "Dropout" and is_random(node)):
            set_inputs(node, node.inputs[0])
            self.dropouts.append(label(node))
        norms = [node for node in nodes if node.op_type == "BatchNormalization" and _is_training(node)]
        # A loss alone is no sign of training: it may be the score that the model is for.
        is_training = self.dropouts or norms or any(node.domain in _TRAINING_DOMAINS for node in nodes)
        if is_training and not self._keep_outputs:
            self._drop_training_outputs(model.graph, norms)
        for node in norms:
            if not any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
                node.attributes.pop("training_mode", None)
                node.resize_outputs(1)
                self.batch_norms.append(label(node))
        return ir.passes.PassResult(model, modified=bool(self.dropouts or self.batch_norms or self.dropped_outputs))

    def _drop_training_outputs(self, graph: ir.Graph, norms: list[ir.Node]) -> None:
        """Drop the outputs of training. If no output is left, the scores that the losses took become the outputs."""
        steps = [node for node in graph if node.op_type in _LOSSES or node.domain in _TRAINING_DOMAINS]
        statistics = [value for node in norms for value in node.outputs[1:]]
        of_training = computed_from(graph, [*statistics, *(value for node in steps for value in node.outputs)])
        self.dropped_outputs = [str(value.name) for value in graph.outputs if value in of_training]
        scores = [node.inputs[0] for node in steps if node.op_type in _LOSSES and node.inputs[0] is not None]
        graph.outputs[:] = [value for value in graph.outputs if value not in of_training] or list(dict.fromkeys(scores))


def _is_training(norm: ir.Node) -> bool:
    return bool(norm.attributes.get_int("training_mode", 0)) or any(value.name for value in norm.outputs[1:])
