"""Decide what turns a graph into an inference graph, record each edit, and apply them to the exporter's copy."""

from collections.abc import Iterator
from dataclasses import dataclass

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.report import Findings
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.analysis.batch_norm import find_batch_statistics, was_trained
from modelkiln.conversion.sources.tensorflow.graph.analysis.dropout import find_dropouts, keep_probability
from modelkiln.conversion.sources.tensorflow.graph.analysis.endpoints import Endpoints
from modelkiln.conversion.sources.tensorflow.graph.analysis.state import refuse_state
from modelkiln.conversion.sources.tensorflow.graph.analysis.switches import choose_settings
from modelkiln.conversion.sources.tensorflow.graph.edits.batch_norm import use_moving_statistics
from modelkiln.conversion.sources.tensorflow.graph.edits.branches import with_values
from modelkiln.conversion.sources.tensorflow.graph.edits.dropout import bypass_dropouts
from modelkiln.conversion.sources.tensorflow.graph.reading.variables import Weights
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import make_node, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.training_nodes import BatchStatistic, InferenceSettings
from modelkiln.conversion.sources.tensorflow.graph.structure.variable_access import drop_updates


@dataclass(frozen=True)
class Plan:
    """The settings for inference, and the whole graph at two stages of following them."""

    settings: InferenceSettings
    folded: Graph  # With its switches fixed, and without the branches that then never run.
    edited: Graph  # Also without dropout, batch statistics and defaults.


def make_plan(endpoints: Endpoints, weights: Weights, findings: Findings) -> Plan:
    outputs = list(endpoints.outputs.values())
    graph = _folded(endpoints.graph, endpoints.constants, outputs)
    for name, value in endpoints.constants.items():
        tensor = endpoints.input_names[name]
        summary = f"Fixed {tensor} at {value.tolist()!r:.80}, as `constants` asks."
        findings.record(Edit.asked("constant", summary, "constants", [tensor]))
    values = _choose_switches(graph, endpoints, findings)
    folded = _folded(graph, values, outputs)

    needed = folded.ancestors(outputs)
    dropouts = {entry: keep_probability(folded, entry) for entry in find_dropouts(folded) if entry.node in needed}
    norms = find_batch_statistics(folded, outputs, endpoints.input_names)
    averages = {name for norm in norms for name in norm.variables}
    statistics = weights.read([name for name in sorted(averages) if weights.has(weights.location(name).key)])
    trained = [norm for norm in norms if _has_trained_averages(norm, statistics)]
    settings = InferenceSettings(endpoints.constants | values, dropouts, trained, averages)
    findings.record(*_training_edits(settings, [norm.node for norm in norms if norm not in trained]))

    graph = folded.copy()
    bypass_dropouts(graph, dropouts)
    drop_updates(graph, averages)
    use_moving_statistics(graph, trained, statistics)
    _use_defaults(graph, outputs, findings)
    idle = needed - graph.ancestors(outputs) - settings.values.keys()
    if names := [public for name, public in endpoints.input_names.items() if name in idle]:
        summary = f"Left out {listed(names)}, which only dropout used."
        findings.record(
            Edit.inferred("input_removed", summary, "No output depends on them once dropout is gone.", names)
        )
    refuse_state(graph, outputs, endpoints.input_names)
    return Plan(settings, folded, graph)


def _choose_switches(graph: Graph, endpoints: Endpoints, findings: Findings) -> dict[str, Array]:
    settings = choose_settings(graph, list(endpoints.outputs.values()), left_to_caller=endpoints.asked_inputs)
    for name, setting in settings.items():
        tensor, make = (
            endpoints.input_names.get(name, f"{name}:0"),
            Edit.assumed if setting.is_a_guess else Edit.inferred,
        )
        summary = f"Fixed {tensor} at {setting.value}: {setting.reason}."
        findings.record(make("training_switch", summary, f"{setting.reason.capitalize()}.", [tensor]))
    return {name: setting.value for name, setting in settings.items()}


def _folded(graph: Graph, values: dict[str, Array], outputs: list[str]) -> Graph:
    graph = with_values(graph, values)
    if dead := [tensor for tensor in outputs if node_name(tensor) not in graph.nodes]:
        message = f"{listed(dead)} is in a branch that does not run at inference."
        raise ModelkilnError("invalid_options", message, "Name a tensor after the branch, or change `constants`.")
    return graph


def _has_trained_averages(norm: BatchStatistic, statistics: dict[str, Array]) -> bool:
    if not norm.variables or not statistics.keys() >= set(norm.variables):
        return False
    return any(was_trained(statistics[name]) for name in norm.variables)


def _training_edits(settings: InferenceSettings, untrained_norms: list[str]) -> Iterator[Edit]:
    if nodes := [dropout.node for dropout in settings.dropouts]:
        evidence = "Uniform noise makes a mask there, and what it keeps is scaled up."
        yield Edit.inferred("dropout", f"Removed dropout at {listed(nodes)}.", evidence, nodes).on_both_sides()
    if nodes := [norm.node for norm in settings.batch_norms]:
        summary = (
            f"Batch normalisation was built only for training at {listed(nodes)}; it now uses its moving statistics."
        )
        evidence = "The graph averages these statistics into variables, which training has moved."
        yield Edit.inferred("batch_norm", summary, evidence, nodes).on_both_sides()
    if untrained_norms:
        summary = (
            f"Batch normalisation at {listed(untrained_norms)} has no trained moving statistics, so it still uses each "
            "batch's own. An example's result depends on the others in its batch."
        )
        evidence = "The checkpoint has no moving averages for it, or only their first values."
        yield Edit.assumed("batch_norm", summary, evidence, untrained_norms)


def _use_defaults(graph: Graph, outputs: list[str], findings: Findings) -> None:
    needed = graph.ancestors(outputs)
    for node in graph:
        if node.op == "PlaceholderWithDefault" and node.name in needed:
            graph.put(make_node(node.name, "Identity", node.input, T=node.attr["dtype"].type))
            default = graph.constant(node.name)
            shown = f" of {default}" if default is not None and default.size == 1 else ""
            summary = (
                f"Kept {node.name}:0 at its default{shown}. `constants` sets another value; `inputs` makes it an input."
            )
            findings.record(Edit.checked("constant", summary, "The graph gives it a default.", [f"{node.name}:0"]))
