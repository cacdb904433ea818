"""The plan: every choice that turns a graph into an inference graph. The export and the reference both follow it."""

from dataclasses import dataclass

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.report import Findings
from modelkiln.conversion.sources.interface import Array
from modelkiln.conversion.sources.tensorflow.graph.analysis import batch_norm, dropout
from modelkiln.conversion.sources.tensorflow.graph.analysis.endpoints import Endpoints
from modelkiln.conversion.sources.tensorflow.graph.analysis.state import refuse_state
from modelkiln.conversion.sources.tensorflow.graph.analysis.switches import choose_settings
from modelkiln.conversion.sources.tensorflow.graph.edits.branches import with_values
from modelkiln.conversion.sources.tensorflow.graph.reading.variables import Weights
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import make_node, node_name


@dataclass(frozen=True)
class Plan:
    outputs: list[str]
    values: dict[str, Array]  # Switches and the caller's constants, by node.
    dropouts: list[dropout.Dropout]
    batch_norms: list[batch_norm.BatchStatistic]  # Those that change to their moving statistics.
    statistics: dict[str, Array]  # The values of those.
    unwritten: set[str]  # Moving averages, which inference must not update.

    @property
    def edited_nodes(self) -> set[str]:
        return {entry.node for entry in self.dropouts} | {entry.node for entry in self.batch_norms}

    def edit(self, graph: Graph) -> None:
        """Make the changes that feeding values cannot."""
        dropout.bypass(graph, self.dropouts)
        batch_norm.drop_updates(graph, self.unwritten)
        batch_norm.use_moving_statistics(graph, self.batch_norms, self.statistics)

    def reference_changes(self) -> list[str]:
        changes = {
            "Dropout is bypassed at": [entry.node for entry in self.dropouts],
            "Moving statistics replace the batch's own at": [entry.node for entry in self.batch_norms],
        }
        return [f"{change} {listed(nodes)}." for change, nodes in changes.items() if nodes]


def make_plan(endpoints: Endpoints, weights: Weights, findings: Findings) -> tuple[Plan, Graph]:
    """The plan, and the whole graph with the plan carried out."""
    outputs = list(endpoints.outputs.values())
    graph = _folded(endpoints.graph, endpoints.constants, outputs)
    settings = choose_settings(graph, outputs, left_to_caller=endpoints.asked_inputs)
    for name, setting in settings.items():
        note = f"Fixed {endpoints.input_names.get(name, f'{name}:0')} at {setting.value}: {setting.reason}."
        (findings.warnings if setting.is_a_guess else findings.decisions).append(note)
    values = {name: setting.value for name, setting in settings.items()}
    graph = _folded(graph, values, outputs)

    needed = graph.ancestors(outputs)
    dropouts = [entry for entry in dropout.find_dropouts(graph) if entry.node in needed]
    if dropouts:
        findings.decisions.append(f"Removed dropout at {listed(entry.node for entry in dropouts)}.")
    norms = batch_norm.find_batch_statistics(graph, outputs, endpoints.input_names)
    averages = {name for norm in norms for name in norm.variables}
    statistics = weights.read([name for name in sorted(averages) if weights.has(weights.location(name).key)])
    trained = [norm for norm in norms if _has_trained_averages(norm, statistics)]
    _note_batch_norms(trained, [norm for norm in norms if norm not in trained], findings)

    plan = Plan(outputs, endpoints.constants | values, dropouts, trained, statistics, averages)
    plan.edit(graph)
    _use_defaults(graph, outputs, findings)
    idle = needed - graph.ancestors(outputs)
    if idle_inputs := [
        public for name, public in endpoints.input_names.items() if name in idle and name not in plan.values
    ]:
        findings.decisions.append(f"Left out {listed(idle_inputs)}, which only dropout used.")
    refuse_state(graph, outputs, endpoints.input_names)
    return plan, graph


def _folded(graph: Graph, values: dict[str, Array], outputs: list[str]) -> Graph:
    graph = with_values(graph, values)
    if dead := [tensor for tensor in outputs if node_name(tensor) not in graph.nodes]:
        message = f"{listed(dead)} is in a branch that does not run at inference."
        raise ModelkilnError("invalid_options", message, "Name a tensor after the branch, or change `constants`.")
    return graph


def _has_trained_averages(norm: batch_norm.BatchStatistic, statistics: dict[str, Array]) -> bool:
    if not norm.variables or not statistics.keys() >= set(norm.variables):
        return False
    return any(batch_norm.was_trained(statistics[name]) for name in norm.variables)


def _note_batch_norms(
    trained: list[batch_norm.BatchStatistic], untrained: list[batch_norm.BatchStatistic], findings: Findings
) -> None:
    if trained:
        findings.decisions.append(
            f"Batch normalisation was built only for training at {listed(norm.node for norm in trained)}; "
            "it now uses its moving statistics."
        )
    if untrained:
        findings.warnings.append(
            f"Batch normalisation at {listed(norm.node for norm in untrained)} has no trained moving statistics, so it "
            "still uses each batch's own. An example's result depends on the others in its batch."
        )


def _use_defaults(graph: Graph, outputs: list[str], findings: Findings) -> None:
    needed = graph.ancestors(outputs)
    for node in graph:
        if node.op == "PlaceholderWithDefault" and node.name in needed:
            graph.put(make_node(node.name, "Identity", node.input, T=node.attr["dtype"].type))
            default = graph.constant(node.name)
            shown = f" of {default}" if default is not None and default.size == 1 else ""
            findings.decisions.append(
                f"Kept {node.name}:0 at its default{shown}. `constants` sets another value; `inputs` makes it an input."
            )
