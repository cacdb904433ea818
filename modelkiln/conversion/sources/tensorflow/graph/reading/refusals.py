"""Refusals of a graph that would run uploaded code, touch files or the network, or keep state."""

import re
from collections.abc import Collection, Iterable

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node

_UNSAFE = re.compile(
    r"\w*PyFunc\w*|ReadFile|WriteFile|MatchingFiles|ImmutableConst|Abort|FileSystemSetConfiguration"
    r"|Save(V2|Slices)?|Restore(V2|Slice)?|MergeV2Checkpoints|LoadAndRemapMatrix|GenerateVocabRemapping"
    r"|InitializeTableFrom\w+|\w*Reader\w*|\w*Dataset\w*|RecordInput|\w*Summary\w*Writer\w*|Write\w*Summary"
    r"|Debug(Identity|NanCount|NumericSummary)\w*|\w*Rpc\w*|Remote\w+|Skipgram|XlaCallModule"
)


def _is_unsafe(node: Node) -> bool:
    if node.op == "PrintV2":
        return bool(node.attr["output_stream"].s.startswith(b"file://"))
    return bool(_UNSAFE.fullmatch(node.op))


def refuse_unsafe(graph: Graph, vetted: Collection[Node] = ()) -> None:
    """Raise if a node is unsafe. `vetted` are those that we have pointed at the upload's own files."""
    unsafe = [node for node in graph.all_nodes() if _is_unsafe(node) and not any(node is other for other in vetted)]
    if unsafe:
        raise ModelkilnError(
            "unsafe_model",
            "The model needs operators that call Python or touch files, which are never run here: "
            f"{listed(f'{node.op} at {node.name}' for node in unsafe)}.",
            "Cut them off: name a tensor after them in `inputs`, or one before them in `outputs`. "
            "Or write that step with TensorFlow operators, and save the model again.",
            operators={node.name: node.op for node in unsafe},
        )


def stateful_model(names: Iterable[str]) -> ModelkilnError:
    return ModelkilnError(
        "unsupported_op",
        f"The model is stateful: it carries {listed(names)} from one run to the next, which an ONNX model cannot do.",
        "Save it with the state as inputs and outputs (in Keras: stateful=False, initial_state=…, return_state=True).",
    )
