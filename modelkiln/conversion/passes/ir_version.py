"""Make a model load in as many runtimes as it can."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

IR_WITH_PLAIN_INITIALIZERS = 4  # Before it, every initializer had to be listed as an input.
_FIRST_IR_FOR_TYPE = {ir.DataType.FLOAT8E4M3FN: 9, ir.DataType.UINT4: 10, ir.DataType.FLOAT4E2M1: 11}


class LowerIrVersionPass(ir.passes.InPlacePass):
    """Set the oldest IR version that the model allows. Exporters write their newest, which older runtimes refuse."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        RemoveUnusedOpsetsPass()(model)
        opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in model.opset_imports.items()]
        values = [*model.graph.inputs, *model.graph.initializers.values()]
        newest_type = max((value.dtype or 0 for value in values), default=0)
        model.ir_version = max(
            onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True),
            IR_WITH_PLAIN_INITIALIZERS,
            *(version for first_type, version in _FIRST_IR_FOR_TYPE.items() if newest_type >= first_type),
        )
        return ir.passes.PassResult(model, modified=True)
