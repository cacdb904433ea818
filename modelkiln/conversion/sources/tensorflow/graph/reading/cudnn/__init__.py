"""Read cuDNN's recurrent layers, which only a GPU runs: their weights, and what Keras writes around them."""

from collections.abc import Collection, Iterator

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope

CUDNN_LAYERS = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
GATE_COUNTS = {b"lstm": 4, b"gru": 3, b"rnn_relu": 1, b"rnn_tanh": 1}


def scopes_with(graph: Graph, operators: Collection[str]) -> Iterator[Scope]:
    """The main graph and each function that it reaches, if they have one of these operators, open for editing."""
    if any(node.op in operators for node in graph):
        yield graph.scope()
    for name in graph.reached(graph):
        if any(node.op in operators for node in graph.functions[name].node_def):
            with graph.editing_function(name) as scope:
                yield scope
