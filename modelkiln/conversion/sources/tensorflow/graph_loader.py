"""What checkpoints, frozen graphs and SavedModels share: from a graph to a `Source`."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.report import Findings, TensorSpec
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.relaxed_shapes import RelaxedShapes
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.tensorflow.exporter.repairs.int8_pairs import about_pairs
from modelkiln.conversion.sources.tensorflow.exporter.support import refuse_unknown
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.analysis.endpoints import Endpoints, SignatureDef, find_endpoints
from modelkiln.conversion.sources.tensorflow.graph.edits.freezing import drop_side_effects, freeze
from modelkiln.conversion.sources.tensorflow.graph.plan import inference_of, make_plan
from modelkiln.conversion.sources.tensorflow.graph.reading.cudnn.decisions import about_cudnn_layers
from modelkiln.conversion.sources.tensorflow.graph.reading.cudnn.keras_layers import adapt_keras_layers
from modelkiln.conversion.sources.tensorflow.graph.reading.cudnn.parameters import replace_parameter_operators
from modelkiln.conversion.sources.tensorflow.graph.reading.files import GraphFiles
from modelkiln.conversion.sources.tensorflow.graph.reading.graph_def import mend_references
from modelkiln.conversion.sources.tensorflow.graph.reading.inlining import inline_calls
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import refuse_unsafe
from modelkiln.conversion.sources.tensorflow.graph.reading.variables import Weights
from modelkiln.conversion.sources.tensorflow.graph.running.channel_ranges import about_channel_ranges
from modelkiln.conversion.sources.tensorflow.graph.running.original import RestoredGraph
from modelkiln.conversion.sources.tensorflow.graph.running.session import read_tables
from modelkiln.conversion.sources.tensorflow.graph.running.untouched import Upload, as_uploaded
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, make_placeholder, shape_of
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import PLACEHOLDERS, TABLES, VARIABLES
from modelkiln.conversion.sources.tensorflow.original import GraphRunner
from modelkiln.conversion.sources.tensorflow.other_weights import choose_averages, choose_checkpoint
from modelkiln.conversion.sources.tensorflow.source import make_source

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Annotations:
    """What a file says about its graph, beyond the nodes."""

    signature: SignatureDef = field(default_factory=SignatureDef)
    restore_op: str = ""
    marked: Collection[str] = ()  # Tensors in the author's own collections.
    assets: Mapping[str, str] = field(default_factory=dict)  # File names, by the tensor that holds each path.


def load_graph(graph: Graph, annotations: Annotations, found: FoundModel, context: Context) -> Source:
    findings, seconds = context.findings, context.limits.trial_seconds
    adapt_keras_layers(graph)
    uploaded = graph.copy()
    inline_calls(graph)
    findings.operators = dict(Counter(node.op for node in graph.pruned(graph.nodes).all_nodes()).most_common())
    mend_references(graph)
    weights = Weights(graph, annotations.restore_op, found.checkpoint, context.scratch)
    replace_parameter_operators(graph, weights)
    endpoints = find_endpoints(graph, annotations.signature, annotations.marked, context)
    outputs = list(endpoints.outputs.values())
    weights = choose_checkpoint(endpoints.graph, outputs, weights, found, context)
    plan = make_plan(endpoints, weights, context)

    explicit, settings = inference_of(plan, endpoints, weights, context)
    inference = explicit.graph
    refuse_unsafe(inference)
    if assertions := [node.name for node in plan.edited.pruned(outputs) if node.op == "Assert"]:
        summary = f"Left out the assertions {listed(assertions, limit=3)}, so the result does not check its inputs."
        findings.record(Edit.checked("assertion", summary, "ONNX has no assertions.", assertions))
    findings.record(*about_cudnn_layers(inference, context.options.inference_mode), *about_channel_ranges(inference))
    _keep_declared_inputs(inference, endpoints, settings.values, context)
    inputs = _inputs(inference, endpoints, context)
    refuse_unknown(inference, inputs.values(), outputs)
    variables = [node.name for node in inference if node.op in VARIABLES]
    files = GraphFiles(choose_averages(weights, variables, endpoints.is_declared, context), annotations.assets, found)
    freeze(inference, files.weights.read(variables))
    relaxed, placeholders = _relax(inference, inputs, context)
    inference = _with_placeholders(inference, placeholders)

    def restore(graph: Graph) -> RestoredGraph:
        graph = _with_placeholders(graph, placeholders)
        return RestoredGraph(graph, inputs.values(), outputs, settings, files, seconds)

    original = _first_that_loads(restore, endpoints.graph, plan.folded, bool(explicit.rewritten), found, findings)
    table_names = [node.name for node in inference if node.op in TABLES]
    tables = read_tables(plan.edited, table_names, files, seconds)
    frozen = Frozen(inference, inputs, endpoints.outputs, tables, list(explicit.state.values()), explicit.rewritten)

    def load_untouched() -> GraphRunner | None:
        if placeholders or settings.dropouts or settings.batch_norms:
            return None
        upload = Upload(uploaded, annotations.restore_op, endpoints.uploaded_names)
        return as_uploaded(upload, endpoints.graph, inputs.values(), outputs, settings, files, seconds)

    findings.record(*(pairs := about_pairs(inference, is_for_an_engine=bool(context.options.engine))))
    writes_pairs = bool(pairs and context.options.engine)
    return make_source(
        frozen,
        original,
        relaxed.saved_shapes,
        offers_frozen_graph=True,
        writes_pairs=writes_pairs,
        load_untouched=load_untouched,
    )


def _first_that_loads(
    restore: Callable[[Graph], RestoredGraph],
    upload: Graph,
    folded: Graph,
    has_writes: bool,
    found: FoundModel,
    findings: Findings,
) -> RestoredGraph:
    """The upload in TensorFlow; or, if its unused branches cannot be imported or need feeding, the folded graph."""
    try:
        return restore(upload)
    except (RunError, ModelkilnError) as error:
        _log.info("The graph cannot be run with all of its branches: %s", error)
        summary = (
            "Branches and assertions that inference does not need were removed from the original too, since "
            "TensorFlow cannot run the graph with them as it is."
        )
        findings.record(Edit.inferred("branch_removed", summary, f"With them, {gist(error)}").on_both_sides())
    folded = folded.copy()
    if not has_writes:  # Control dependencies are what runs and orders the writes.
        drop_side_effects(folded)
    try:
        return restore(folded)
    except RunError as error:
        hint = "Save it again with the TensorFlow that made it, as a frozen graph or a SavedModel."
        raise ModelkilnError("corrupt_model", f"TensorFlow cannot load {found.main.name}: {error}", hint) from error


def _relax(inference: Graph, inputs: dict[str, str], context: Context) -> tuple[RelaxedShapes, list[Node]]:
    """The inputs with the sizes that the caller changes left open, and a placeholder for each such input."""
    nodes = {name: inference.nodes[node] for name, node in inputs.items()}
    specs = [TensorSpec(name=name, dtype="", shape=shape_of(node.attr["shape"].shape)) for name, node in nodes.items()]
    relaxed = RelaxedShapes(specs, context.options)
    changed = (spec for spec in relaxed.inputs if spec.name in relaxed.saved_shapes)
    return relaxed, [
        make_placeholder(inputs[each.name], nodes[each.name].attr["dtype"].type, each.shape) for each in changed
    ]


def _with_placeholders(graph: Graph, placeholders: list[Node]) -> Graph:
    if not placeholders:
        return graph
    return replace(graph, nodes=graph.nodes | {node.name: node for node in placeholders}, stated_shapes={})


def _keep_declared_inputs(inference: Graph, endpoints: Endpoints, fixed: Collection[str], context: Context) -> None:
    """Put back the signature's inputs that no output needs, unless the caller has cut the model."""
    declared = endpoints.declared_inputs
    if context.options.outputs or not declared.issuperset(endpoints.asked_inputs):
        return
    for name in sorted(declared.difference(inference.nodes, fixed)):
        if shape_of(endpoints.graph.nodes[name].attr["shape"].shape) is not None:
            inference.put(endpoints.graph.nodes[name])
            continue
        public = endpoints.input_names[name]
        summary = (
            f"Left out the signature's {public}, which is unused and has no shape. "
            "To keep it, give it a shape in `inputs`."
        )
        evidence = "An ONNX input needs a rank, and no output depends on this one."
        context.findings.record(Edit.assumed("input_removed", summary, evidence, [public]))


def _inputs(inference: Graph, endpoints: Endpoints, context: Context) -> dict[str, str]:
    """The placeholders that the outputs need, by public name: first in the caller's order, then in the file's."""
    needed = [node.name for node in endpoints.graph if node.op in PLACEHOLDERS and node.name in inference.nodes]
    needed = [name for name in needed if inference.nodes[name].op in PLACEHOLDERS]
    names = endpoints.input_names
    if idle := [entry.name for name, entry in endpoints.asked_inputs.items() if name not in needed]:
        message = f"The outputs ({listed(endpoints.outputs)}) do not depend on {listed(idle)}."
        hint = f"They depend on {listed(names[name] for name in needed) or 'no input'}. Correct `inputs` or `outputs`."
        raise ModelkilnError("invalid_options", message, hint)
    if not needed:
        message = f"The outputs ({listed(endpoints.outputs)}) depend on no input."
        raise ModelkilnError("needs_options", message, "Name the tensor where the data comes in with `inputs`.")
    if piped := [names[name] for name in needed if name in endpoints.from_pipeline]:
        summary = f"Replaced the input pipeline with plain inputs: {listed(piped)}."
        evidence = "These tensors come out of a queue, an iterator or a parser of examples."
        edit = Edit.inferred("input_pipeline", summary, evidence, piped)
        if endpoints.before_pipeline and endpoints.from_pipeline.isdisjoint(endpoints.asked_inputs):
            summary += (
                f" They take what the pipeline makes of {listed(endpoints.before_pipeline)}, so your code must now do "
                "that parsing and preprocessing. Name the new inputs in `inputs` to confirm this."
            )
            edit = Edit.assumed("input_pipeline", summary, evidence, piped)
        context.findings.record(edit)
    return {names[name]: name for name in dict.fromkeys([*endpoints.asked_inputs, *needed])}
