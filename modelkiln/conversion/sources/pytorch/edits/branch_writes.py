"""Keep the exporter from losing a write in a branch that also has the written tensor as its result."""

from typing import Any

from modelkiln.conversion.sources.pytorch.analysis.script_reader import read_script, value_for
from modelkiln.conversion.sources.pytorch.analysis.stale_views import Aliases
from modelkiln.conversion.sources.pytorch.edits.building import insert


def copy_written_results(module: Any) -> None:
    """The exporter passes such a tensor out of the branch only if it is not among the results. So a copy is."""
    graph = module.forward.graph
    if not graph.findNode("prim::If"):
        return
    flow = read_script(module)
    aliases = Aliases(flow)
    for branch in (call for call in flow.graph.all_calls() if call.operator == "If"):
        for block, body in zip(branch.blocks, branch.node.blocks(), strict=True):
            writes = (call for call in block.all_calls() if call.written and call.written[0].is_tensor)
            read_later = {aliases.itself(call.written[0]) for call in writes if _is_read_after(call.node, branch.node)}
            for position, result in enumerate(list(body.outputs())):
                if aliases.itself(value_for(result)) in read_later:
                    with graph.insert_point_guard(body.returnNode()):
                        body.returnNode().replaceInput(position, insert(graph, "clone", result))


def _is_read_after(write: Any, branch: Any) -> bool:
    users = (use.user for use in write.inputsAt(0).uses())
    return any(not _is_within(user, branch) and user.isAfter(branch) for user in users)


def _is_within(node: Any, outer: Any) -> bool:
    owner = node.owningBlock().owningNode()
    return owner is not None and (owner is outer or _is_within(owner, outer))
