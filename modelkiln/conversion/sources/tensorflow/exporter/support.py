"""List every operator that cannot be exported, before the exporter can crash on one."""

import re
from collections import defaultdict
from collections.abc import Collection

from tf2onnx import constants, handler, onnx_opset  # noqa: F401  Importing onnx_opset registers the handlers.

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import DEFAULT_OPSET
from modelkiln.conversion.sources.tensorflow.exporter.repairs import HANDLERS, arrays
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.structure.cuts import CutName, cuts_around
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import definition
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import LAYERS, MOVES, RANDOM

NEWEST_OPSET = max(constants.OPSET_TO_IR_VERSION)
# These have no handler, but vanish when tf2onnx rewrites the loop or branch around them.
_REWRITTEN = {"Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch", "Assert", *arrays.OPERATORS}
_RANDOM = r"Stateless(Random|Truncated)\w+"
# What the operators are there for, in the words that their authors know.
_CAUSES = {
    r"Decode(AndCrop)?(Jpeg|Png|Gif|Bmp|WebP|Image)": "The model decodes image files; give it pixels instead.",
    r"DecodeWav": "The model decodes WAV files; give it audio samples instead.",
    r"(Static)?RegexReplace|StringSplit(V2)?|StringNGrams|Unicode\w+": (
        "The model splits or cleans text, as Keras's TextVectorization does, so that step must move outside the model."
    ),
    r"Sentencepiece\w+|\w*Tokenize\w*|TFText>\w+|RegexSplit\w*|(CaseFold|Normalize)UTF8\w*": (
        "The model holds a tokenizer of TensorFlow Text; give it token ids instead."
    ),
    r"StringToHashBucket\w*|(Sparse|Ragged)Cross\w*": (
        "The model hashes strings, as Keras's Hashing layers do, which ONNX cannot."
    ),
    _RANDOM: "The model has random layers switched on, such as augmentation or dropout.",
    r"Addons>\w+": "Operators that begin with Addons> are TensorFlow Addons' own.",
    r"SimpleML\w+": "The model holds a decision forest of TensorFlow Decision Forests.",
}


def _exportable(opset: int) -> set[str]:
    return {*handler.tf_op.create_mapping(min(opset, NEWEST_OPSET), None), *HANDLERS, *_REWRITTEN}


def choose_opset(frozen: Frozen, asked: int | None, cut_name: CutName) -> int:
    graph, inputs = frozen.graph, list(frozen.inputs.values())
    first = asked or DEFAULT_OPSET
    opsets = range(first, max(first, NEWEST_OPSET) + 1)
    enough = next((opset for opset in opsets if not _lacking(graph, inputs, _exportable(opset))), None)
    if enough is None:
        raise _refusal(graph, inputs, list(frozen.outputs.values()), _exportable(NEWEST_OPSET), cut_name)
    if asked and enough != asked:
        operators = sorted({operator for _, operator, _ in _lacking(graph, inputs, _exportable(asked))})
        message = f"Opset {asked} is too old for {listed(operators)}."
        hint = f"Ask for opset {enough} or later, or leave `opset` out."
        raise ModelkilnError("invalid_options", message, hint, suggested_options=[{"opset": enough}])
    return enough


def refuse_unknown(graph: Graph, inputs: Collection[str], outputs: Collection[str]) -> None:
    """Refuse operators that TensorFlow itself lacks, which would stop the original from loading."""
    unknown = {node.op for node in graph.all_nodes() if definition(node.op) is None} - graph.functions.keys()
    if unknown:
        exportable = _exportable(NEWEST_OPSET) - unknown | {"ReadVariableOp", "ResourceGather", "RefEnter", "RefSwitch"}
        raise _refusal(graph, inputs, outputs, exportable, str)


def _lacking(graph: Graph, inputs: Collection[str], exportable: set[str]) -> list[tuple[str, str, str]]:
    """The top-level node, the operator and its place. What depends only on constants is folded, so it is fine."""
    sources = [node.name for node in graph if node.op in RANDOM or definition(node.op) is None]
    live = graph.descendants([*inputs, *sources])
    return [
        (node.name, inner.op, node.name if inner is node else f"{inner.name} in the body of {node.name}")
        for node in graph.ordered()
        if node.name in live
        for inner in graph.within(node)
        if inner.op not in exportable
    ]


def _refusal(
    graph: Graph, inputs: Collection[str], outputs: Collection[str], exportable: set[str], cut_name: CutName
) -> ModelkilnError:
    lacking = _lacking(graph, inputs, exportable)
    places = defaultdict(list)
    for _, operator, place in lacking:
        places[operator].append(place)
    causes = [cause for pattern, cause in _CAUSES.items() if any(re.fullmatch(pattern, each) for each in places)]
    if steps := _steps_after_decoding(graph, places.keys()):
        causes.append(f"The steps after decoding can be converted: {listed(steps)}.")
    switches = [{"inference_mode": True}] if _CAUSES[_RANDOM] in causes else []
    return ModelkilnError(
        "unsupported_op",
        "These operators cannot be converted to ONNX: "
        + "; ".join(f"{operator} (at {listed(where, limit=3)})" for operator, where in places.items())
        + " ".join([".", *causes]),
        "Cut them off with `inputs` or `outputs`, and do that part outside the model. Or replace them and save again.",
        operators=dict(places),
        suggested_options=[*switches, *cuts_around(graph, {name for name, _, _ in lacking}, inputs, outputs, cut_name)],
    )


def _steps_after_decoding(graph: Graph, refused: Collection[str]) -> list[str]:
    """The operators between a file's decoding and the first layer, whose work the caller must not do again."""
    decoded = graph.descendants((node.name for node in graph if node.op.startswith("Decode")), by_value=True)
    layers = graph.descendants(name for name in decoded if graph.nodes[name].op in LAYERS)
    before = (decoded & graph.top_level()) - layers
    kinds = dict.fromkeys(node.op for node in graph.ordered() if node.name in before)
    return [kind for kind in kinds if kind not in {*refused, *MOVES, *_REWRITTEN}]
