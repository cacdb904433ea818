"""Decide which dropouts and batch statistics go, following the option `inference_mode`, and record why."""

from collections.abc import Iterator

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.tensorflow.graph.analysis.batch_norm import was_trained
from modelkiln.conversion.sources.tensorflow.graph.analysis.dropout import find_dropouts, is_off
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.training_nodes import BatchStatistic, Dropout

_STRICT = {"Greater", "Less"}
_IGNORES_SWITCHES = "The graph's training switches do not turn it off"
_MIXES_EXAMPLES = "An example's result depends on the others in its batch."


def choose_dropouts(
    graph: Graph, is_declared: bool, has_switches: bool, context: Context
) -> tuple[list[Dropout], list[Dropout]]:
    """The dropouts to remove: those that keep everything as the graph is set, and those that must be made to."""
    dropouts, asked = find_dropouts(graph), context.options.inference_mode
    switched_off = [dropout for dropout in dropouts if is_off(graph, dropout)]
    # `noise > 0` drops the one value in millions for which the noise is exactly 0, so the original cannot keep it.
    leaky = [each for each in switched_off if graph.nodes[each.mask].op in _STRICT and not each.amount_when_off]
    if nodes := [dropout.node for dropout in leaky]:
        summary = f"Removed dropout at {listed(nodes)}, whose rate is 0."
        context.findings.record(Edit.inferred("dropout", summary, "The graph gives that rate.", nodes).on_both_sides())
    wired_in = [dropout for dropout in dropouts if dropout.is_scaled and dropout not in switched_off]
    switched_off = [dropout for dropout in switched_off if dropout not in leaky]
    if nodes := [dropout.node for dropout in switched_off]:
        summary = f"Removed dropout at {listed(nodes)}, which is set to keep everything."
        context.findings.record(Edit.checked("dropout", summary, "The original runs with it, at that amount.", nodes))
    nodes = [dropout.node for dropout in wired_in]
    if nodes and asked is False:
        summary = f"Kept dropout at {listed(nodes)}, as `inference_mode` asks."
        context.findings.record(Edit.asked("dropout", summary, "inference_mode", nodes))
        return switched_off, leaky
    if nodes:
        summary = f"Removed dropout at {listed(nodes)}."
        evidence = "Plain uniform noise makes a mask there, and the scale is the inverse of the keep probability."
        edit = Edit.inferred("dropout", summary, evidence, nodes)
        if asked:
            edit = Edit.asked("dropout", summary, "inference_mode", nodes)
        elif is_declared or has_switches:
            doubt = "The signature has it switched on" if is_declared else _IGNORES_SWITCHES
            summary += f" {doubt}, perhaps on purpose. Set `inference_mode` to true to confirm this."
            edit = Edit.assumed("dropout", summary, evidence, nodes)
        context.findings.record(edit.on_both_sides())
    return switched_off, [*wired_in, *leaky]


def choose_batch_norms(
    norms: list[BatchStatistic],
    statistics: dict[str, Array],
    is_declared: bool,
    has_switches: bool,
    has_dropout: bool,
    context: Context,
) -> list[BatchStatistic]:
    """The batch statistics to replace with moving ones. A signature means what it computes, so it keeps its own."""
    asked = context.options.inference_mode
    saved = [norm for norm in norms if norm.variables and statistics.keys() >= set(norm.variables)]
    usable = [norm for norm in saved if asked or any(was_trained(statistics[name]) for name in norm.variables)]
    replaced = usable if asked or (asked is None and not is_declared) else []
    context.findings.record(*_batch_norm_edits(norms, usable, replaced, asked, has_switches, has_dropout))
    return replaced


def _batch_norm_edits(
    norms: list[BatchStatistic],
    usable: list[BatchStatistic],
    replaced: list[BatchStatistic],
    asked: bool | None,
    has_switches: bool,
    has_dropout: bool,
) -> Iterator[Edit]:
    caveat = " Dropout then stays too, so also set `validation.required` to false." * has_dropout
    if asked is False:
        if nodes := [norm.node for norm in norms]:
            summary = f"Kept each batch's own statistics at {listed(nodes)}, as `inference_mode` asks."
            yield Edit.asked("batch_norm", f"{summary} {_MIXES_EXAMPLES}", "inference_mode", nodes)
        return
    if nodes := [norm.node for norm in replaced]:
        summary = (
            f"Batch normalisation was built only for training at {listed(nodes)}; it now uses its moving statistics."
        )
        evidence = "The graph averages these statistics into variables, which training has updated."
        make = Edit.asked if asked else Edit.assumed if has_switches else Edit.inferred
        if has_switches and not asked:
            summary += (
                f" {_IGNORES_SWITCHES}, perhaps on purpose. Set `inference_mode` to true to confirm this, or to false "
                f"for each batch's own statistics.{caveat}"
            )
        yield make("batch_norm", summary, "inference_mode" if asked else evidence, nodes).on_both_sides()
    elif nodes := [norm.node for norm in usable]:
        summary = (
            f"Batch normalisation at {listed(nodes)} uses each batch's own statistics, as the signature does. "
            f"{_MIXES_EXAMPLES} Set `inference_mode` to true for its moving statistics, or to false to confirm this."
            f"{caveat}"
        )
        yield Edit.assumed("batch_norm", summary, "It was saved in training mode, perhaps on purpose.", nodes)
    if nodes := [norm.node for norm in norms if norm not in usable]:
        summary = (
            f"Batch normalisation at {listed(nodes)} has no trained moving statistics, so it still uses each "
            f"batch's own. {_MIXES_EXAMPLES} Set `inference_mode` to false to confirm this.{caveat}"
        )
        evidence = "The checkpoint has no moving averages for it, or only their initial values."
        yield Edit.assumed("batch_norm", summary, evidence, nodes)
