"""Clean a graph up, and make it load in as many runtimes as it can."""

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

_IR_WITH_PLAIN_INITIALIZERS = 4
_FIRST_IR_FOR_TYPE = {ir.DataType.FLOAT8E4M3FN: 9, ir.DataType.UINT4: 10, ir.DataType.FLOAT4E2M1: 11}


def prune(model: ir.Model) -> None:
    passes.RemoveUnusedNodesPass()(model)


def lift_constants(model: ir.Model) -> None:
    """Only initializers can be kept outside the model's file, or be left out while shapes are inferred."""
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)


def lower_ir_version(model: ir.Model) -> None:
    """Exporters write the newest IR version that they know, which older runtimes refuse for no reason."""
    passes.RemoveUnusedOpsetsPass()(model)
    opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in model.opset_imports.items()]
    values = [*model.graph.inputs, *model.graph.initializers.values()]
    newest_type = max((value.dtype or 0 for value in values), default=0)
    model.ir_version = max(
        onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True),
        _IR_WITH_PLAIN_INITIALIZERS,
        *(version for first_type, version in _FIRST_IR_FOR_TYPE.items() if newest_type >= first_type),
    )
