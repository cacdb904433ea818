"""What checkpoints, frozen graphs and SavedModels share: from a graph to a `Source`."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.relaxed_shapes import RelaxedShapes
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.tensorflow.exporter.support import refuse_unknown
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.analysis.endpoints import Endpoints, Signature, find_endpoints
from modelkiln.conversion.sources.tensorflow.graph.edits.freezing import freeze, inference_part
from modelkiln.conversion.sources.tensorflow.graph.plan import make_plan
from modelkiln.conversion.sources.tensorflow.graph.reading.graph_def import mend_references
from modelkiln.conversion.sources.tensorflow.graph.reading.inlining import inline_calls
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import refuse_unsafe
from modelkiln.conversion.sources.tensorflow.graph.reading.variables import Weights
from modelkiln.conversion.sources.tensorflow.graph.running.original import Original
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import make_placeholder, shape_of
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import PLACEHOLDERS, TABLES, VARIABLES
from modelkiln.conversion.sources.tensorflow.source import TensorFlowSource


@dataclass(frozen=True)
class Annotations:
    """What a file says about its graph, beyond the nodes."""

    signature: Signature = field(default_factory=Signature)
    restore_op: str = ""
    marked: Collection[str] = ()  # Tensors in the author's own collections.
    assets: Mapping[str, str] = field(default_factory=dict)  # File names, by the tensor that holds each path.


def load_graph(graph: Graph, annotations: Annotations, found: FoundModel, context: Context) -> Source:
    findings = context.findings
    inline_calls(graph)
    findings.operators = dict(Counter(node.op for node in graph.pruned(graph.nodes).all_nodes()).most_common())
    mend_references(graph)
    weights = Weights(graph, annotations.restore_op, found.checkpoint, context.scratch)
    endpoints = find_endpoints(graph, annotations.signature, annotations.marked, context)
    plan, planned = make_plan(endpoints, weights, findings)

    inference = inference_part(planned, plan.outputs)
    refuse_unsafe(inference)
    inputs = _inputs(inference, endpoints, context)
    refuse_unknown(inference, inputs.values(), plan.outputs)
    variables = [node.name for node in inference if node.op in VARIABLES]
    shadow_changes = _choose_shadows(weights, variables, context)
    freeze(inference, weights.read(variables))

    relaxed = _loosen(inputs, [inference, endpoints.graph, planned], context)
    seconds = context.limits.trial_seconds
    original = Original(endpoints.graph, planned, plan, weights, annotations.assets, found, seconds)
    tables = {node.name: original.table(node.name) for node in inference if node.op in TABLES}
    frozen = Frozen(inference, inputs, endpoints.outputs, tables)
    source = TensorFlowSource(frozen, original, original.changes + shadow_changes, offers_frozen_graph=True)
    source.traits.saved_shapes = relaxed.saved_shapes
    return source


def _loosen(inputs: dict[str, str], graphs: list[Graph], context: Context) -> RelaxedShapes:
    nodes = {name: graphs[0].nodes[node] for name, node in inputs.items()}
    specs = [TensorSpec(name=name, dtype="", shape=shape_of(node.attr["shape"].shape)) for name, node in nodes.items()]
    relaxed = RelaxedShapes(specs, context.options)
    for spec in relaxed.inputs:
        for graph in graphs if spec.name in relaxed.saved_shapes else ():
            graph.put(make_placeholder(inputs[spec.name], nodes[spec.name].attr["dtype"].type, spec.shape))
            graph.stated_shapes = {}
    return relaxed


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
        context.findings.decisions.append(f"Replaced the input pipeline with plain inputs: {listed(piped)}.")
    return {names[name]: name for name in dict.fromkeys([*endpoints.asked_inputs, *needed])}


def _choose_shadows(weights: Weights, variables: list[str], context: Context) -> list[str]:
    """Returns how that changes the reference."""
    shadowed = weights.with_shadows(variables)
    if not context.options.moving_averages:
        if shadowed:
            context.findings.decisions.append(
                f"Used the weights that the graph reads. The checkpoint also has moving averages of {len(shadowed)} of "
                'them; {"moving_averages": true} uses those.'
            )
        return []
    if not shadowed:
        message = "The checkpoint has no ExponentialMovingAverage of any weight that the outputs need."
        raise ModelkilnError("invalid_options", message, "Leave `moving_averages` out.")
    weights.use_shadows(shadowed)
    context.findings.decisions.append(f"Used the moving averages of {listed(shadowed)}.")
    return [f"{len(shadowed)} variables are restored from their moving averages, as `moving_averages` asks."]
