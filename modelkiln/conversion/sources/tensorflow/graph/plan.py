"""Decide what turns a graph into an inference graph, record each edit, and apply them to the exporter's copy."""

from dataclasses import dataclass, replace

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.report import Findings
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.tensorflow.graph.analysis.batch_norm import find_batch_statistics
from modelkiln.conversion.sources.tensorflow.graph.analysis.defaults import choose_defaults
from modelkiln.conversion.sources.tensorflow.graph.analysis.endpoints import Endpoints
from modelkiln.conversion.sources.tensorflow.graph.analysis.random_layers import refuse_random_layers
from modelkiln.conversion.sources.tensorflow.graph.analysis.state import choose_updates
from modelkiln.conversion.sources.tensorflow.graph.analysis.switches import choose_settings, find_flags
from modelkiln.conversion.sources.tensorflow.graph.analysis.training import gradient_nodes
from modelkiln.conversion.sources.tensorflow.graph.analysis.unsaved_state import find_initialisers
from modelkiln.conversion.sources.tensorflow.graph.analysis.wired_in import choose_batch_norms, choose_dropouts
from modelkiln.conversion.sources.tensorflow.graph.edits.batch_norm import drop_averaging, use_moving_statistics
from modelkiln.conversion.sources.tensorflow.graph.edits.branches import with_values
from modelkiln.conversion.sources.tensorflow.graph.edits.dropout import bypass_dropouts
from modelkiln.conversion.sources.tensorflow.graph.edits.noise import drop_silent_noise
from modelkiln.conversion.sources.tensorflow.graph.edits.state.explicit import (
    Inference,
    SavedVariables,
    with_explicit_state,
)
from modelkiln.conversion.sources.tensorflow.graph.reading.variables import Weights
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, make_node, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.training_nodes import InferenceSettings
from modelkiln.conversion.sources.tensorflow.graph.structure.variable_access import delay_updates, drop_updates


@dataclass(frozen=True)
class Plan:
    """The settings for inference, and the whole graph at two stages of following them."""

    settings: InferenceSettings
    folded: Graph  # With its switches fixed, and without the branches that then never run.
    edited: Graph  # Also without dropout, batch statistics and defaults.


def make_plan(endpoints: Endpoints, weights: Weights, context: Context) -> Plan:
    outputs, findings = list(endpoints.outputs.values()), context.findings
    graph = _folded(endpoints.graph, endpoints.constants, outputs)
    for name, value in endpoints.constants.items():
        tensor = endpoints.input_names[name]
        summary = f"Fixed {tensor} at {value.tolist()!r:.80}, as `constants` asks."
        findings.record(Edit.asked("constant", summary, "constants", [tensor]))
    values = _choose_switches(graph, endpoints, findings)
    folded = _folded(graph, values, outputs)

    switched_off, wired_in = choose_dropouts(folded.pruned(outputs), endpoints.is_declared, bool(values), context)
    norms = find_batch_statistics(folded, outputs, endpoints.input_names)
    averages = {name for norm in norms for name in norm.variables}
    statistics = weights.read([name for name in sorted(averages) if weights.has(weights.location(name).key)])
    replaced = choose_batch_norms(
        norms, statistics, endpoints.is_declared, bool(values), any(each.is_scaled for each in wired_in), context
    )

    graph = folded.copy()
    bypass_dropouts(graph, [*switched_off, *wired_in])
    drop_averaging(graph)
    # An average that the outputs read as well as update is state, unless it takes a statistic's place.
    averages -= graph.ancestors(outputs) - {name for norm in replaced for name in norm.variables}
    drop_updates(graph, averages)
    use_moving_statistics(graph, replaced, statistics)
    values = endpoints.constants | values
    idle = folded.ancestors(outputs) - graph.ancestors(outputs) - values.keys() - endpoints.declared_inputs
    if names := [public for name, public in endpoints.input_names.items() if name in idle]:
        summary = f"Left out {listed(names)}, which only dropout used."
        findings.record(
            Edit.inferred("input_removed", summary, "No output depends on them once dropout is gone.", names)
        )
    lacks_a_switch = not (values or endpoints.is_declared) and bool(gradient_nodes(graph))
    if defaults := choose_defaults(graph.pruned(outputs), lacks_a_switch, findings):
        _use_defaults(graph, defaults)
        graph = _folded(graph, {}, outputs)
    if silent := drop_silent_noise(graph, outputs):
        summary = f"Removed the noise at {listed(silent)}, which is multiplied by 0."
        findings.record(Edit.checked("inference_mode", summary, "The original runs with it.", silent))
    refuse_random_layers(graph, outputs, endpoints.input_names)
    updates = choose_updates(graph, endpoints, averages, context)
    delay_updates(graph, updates.afterwards, outputs)
    _record_kept_flags(graph, endpoints, findings)
    return Plan(InferenceSettings(values, wired_in, replaced, averages, updates), folded, graph)


def inference_of(
    plan: Plan, endpoints: Endpoints, weights: Weights, context: Context
) -> tuple[Inference, InferenceSettings]:
    """The part of the edited graph that inference needs, and the settings with what the original needs for state."""
    outputs, updates = list(endpoints.outputs.values()), plan.settings.updates.nodes
    unsaved = find_initialisers(plan.edited, [*outputs, *updates], weights, context)
    saved = SavedVariables(
        lambda name: unsaved[name].value if name in unsaved else weights.read([name])[name], weights.label
    )
    taken = [*endpoints.input_names.values(), *endpoints.outputs]
    inference = with_explicit_state(plan.edited, outputs, updates, saved, taken)
    context.findings.record(*inference.edits)
    initialisers = {name: each.node for name, each in unsaved.items()}
    return inference, replace(plan.settings, state=list(inference.state), initialisers=initialisers)


def _choose_switches(graph: Graph, endpoints: Endpoints, findings: Findings) -> dict[str, Array]:
    outputs, declared = list(endpoints.outputs.values()), endpoints.declared_inputs
    settings = choose_settings(graph, outputs, endpoints.asked_inputs, declared)
    for name, setting in settings.items():
        tensor, evidence = endpoints.input_names.get(name, f"{name}:0"), f"{setting.reason.capitalize()}."
        summary = f"Fixed {tensor} at {setting.value.tolist()}: {setting.reason}."
        if name in declared:
            summary += " It is an input of the signature, but not of the converted model."
        if setting.is_a_guess or name in declared:
            edit = Edit.assumed(
                "training_switch", f"{summary} Confirm or change it in `constants`.", evidence, [tensor]
            )
        else:
            edit = Edit.inferred("training_switch", summary, evidence, [tensor])
        findings.record(edit.with_value(setting.value.tolist()) if name in declared else edit)
    return {name: setting.value for name, setting in settings.items()}


def _record_kept_flags(graph: Graph, endpoints: Endpoints, findings: Findings) -> None:
    settled = {*endpoints.asked_inputs, *endpoints.declared_inputs}
    flags = [name for name in find_flags(graph.pruned(endpoints.outputs.values())) if name not in settled]
    if names := [endpoints.input_names[name] for name in flags if name in endpoints.input_names]:
        summary = f"Kept {listed(names)} as input: it does not look like a training switch. Use `constants` to fix it."
        findings.record(Edit.checked("training_switch", summary, "Both branches are converted.", names))


def _folded(graph: Graph, values: dict[str, Array], outputs: list[str]) -> Graph:
    graph = with_values(graph, values)
    if dead := [tensor for tensor in outputs if node_name(tensor) not in graph.nodes]:
        message = f"{listed(dead)} is in a branch that does not run at inference."
        raise ModelkilnError("invalid_options", message, "Name a tensor after the branch, or change `constants`.")
    return graph


def _use_defaults(graph: Graph, placeholders: list[Node]) -> None:
    for node in placeholders:
        graph.put(make_node(node.name, "Identity", node.input, T=node.attr["dtype"].type))
