"""Give a clamp's bounds one type, since the exporter's type promotion fails on clamp(x, 0, 0.5)."""

import torch

from modelkiln.conversion.sources.pytorch.analysis.program_reader import read_program


def unify_clamp_bounds(program: torch.export.ExportedProgram) -> None:
    for call in read_program(program).graph.all_calls():
        kinds = {type(call.arguments.get(name)) for name in ("min", "max")}
        if call.operator.removesuffix("_") in ("clamp", "clip") and kinds == {int, float}:
            call.node.args = (call.node.args[0], float(call.arguments["min"]), float(call.arguments["max"]))
            call.node.kwargs = {}
    for module in (part for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule)):
        module.recompile()
