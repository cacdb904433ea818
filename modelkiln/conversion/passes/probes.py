"""Expose intermediate tensors as outputs."""

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.conversion.core.tensors import probe_name


class AddProbesPass(ir.passes.InPlacePass):
    """Add an output, named by `probe_name`, for each of these tensors."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        tensors = {value.name: value for node in model.graph for value in node.outputs}
        for name in self._names:
            probe = ir.node("Identity", [tensors[name]])
            probe.outputs[0].name, probe.outputs[0].type = probe_name(name), tensors[name].type
            model.graph.append(probe)
            model.graph.outputs.append(probe.outputs[0])
        return ir.passes.PassResult(model, modified=bool(self._names))
