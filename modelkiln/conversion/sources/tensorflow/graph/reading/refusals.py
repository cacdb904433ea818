"""Refusals of a graph that would run uploaded code or touch files, is compiled, or has state that cannot convert."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node

_UNSAFE = re.compile(
    r"\w*PyFunc\w*|ReadFile|WriteFile|MatchingFiles|ImmutableConst|Abort|FileSystemSetConfiguration"
    r"|Save(V2|Slices)?|Restore(V2|Slice)?|MergeV2Checkpoints|LoadAndRemapMatrix|GenerateVocabRemapping"
    r"|InitializeTableFrom\w+|\w*Reader\w*|\w*Dataset\w*|RecordInput|\w*Summary\w*Writer\w*|Write\w*Summary"
    r"|Debug(Identity|NanCount|NumericSummary)\w*|\w*Rpc\w*|Remote\w+|Skipgram"
)
_WITHIN_A_LAYER = re.compile(r"state(ful|less)_\w+|(cond|map|while)(_\d+)?")
_STATE_AS_INPUTS = (
    "Save it with the state as inputs and outputs (in Keras: stateful=False, initial_state=…, return_state=True)."
)


def _is_unsafe(node: Node) -> bool:
    if node.op == "PrintV2":
        return bool(node.attr["output_stream"].s.startswith(b"file://"))
    return bool(_UNSAFE.fullmatch(node.op))


def refuse_unsafe(graph: Graph, vetted: Collection[Node] = ()) -> None:
    """Raise if a node is unsafe. `vetted` are those that we have pointed at the upload's own files."""
    _refuse_compiled(graph)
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


def _refuse_compiled(graph: Graph) -> None:
    if modules := [node.name for node in graph.all_nodes() if node.op == "XlaCallModule"]:
        raise ModelkilnError(
            "unsupported_op",
            f"The network is a StableHLO program inside XlaCallModule (at {listed(modules, limit=3)}), as JAX's "
            "jax2tf writes it. It has no TensorFlow operators to convert.",
            "For a Keras model, upload its .keras file. For any other, convert it to TFLite and upload that "
            'file: open("model.tflite", "wb").write(tf.lite.TFLiteConverter.from_saved_model("saved").convert())',
            operators={"XlaCallModule": modules},
        )


def random_layers(draws: Iterable[str], suggestions: Sequence[Mapping[str, object]]) -> ModelkilnError:
    """The refusal of a model in which these nodes draw random numbers from a seed that each run moves on."""
    scopes = (
        [scope for scope in name.split("/")[:-1] if not _WITHIN_A_LAYER.fullmatch(scope)] or [name] for name in draws
    )
    layers = list(dict.fromkeys(each[-1] for each in scopes))
    return ModelkilnError(
        "unsupported_op",
        f"The model was saved with random layers switched on, such as augmentation or dropout: {listed(layers)}. It "
        "would give another result on each run.",
        "Upload a Keras model as a .keras file, with `inference_mode` if it calls them with training=True. Or export "
        "it again with training=False. Augmentation at the front can also be cut off with `inputs`.",
        layers=layers,
        suggested_options=suggestions,
    )


def stateful_model(names: Iterable[str], why: str = "", hint: str = _STATE_AS_INPUTS) -> ModelkilnError:
    """The refusal of state that cannot be made into an input and an output. `why` is a sentence."""
    names = list(names)
    message = f"The model is stateful, and {listed(names)} cannot be converted to an input and an output. {why}"
    return ModelkilnError("unsupported_op", message.rstrip(), hint, state=names)
