"""Restore the numbers that the torch.export exporter rounds to float32 on their way into float64 arithmetic."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from modelkiln.conversion.sources.pytorch.analysis.program_reader import read_program


def restore_doubles(model: ir.Model, program: torch.export.ExportedProgram) -> None:
    """A constant is restored if it is cast straight to float64, and only one number in the program rounds to it."""
    numbers = defaultdict[float, set[float]](set)
    for call in read_program(program).graph.all_calls():
        for number in (leaf for leaf in pytree.tree_leaves(call.arguments) if isinstance(leaf, float)):
            with np.errstate(over="ignore"):
                numbers[float(np.float32(number))].add(number)
    for cast in filter(_casts_to_double, list(model.graph.all_nodes())):
        source = cast.inputs[0]
        rounded = ir.convenience.get_const_tensor(source) if source and source.producer() else None
        if rounded is None or rounded.dtype != ir.DataType.FLOAT or rounded.size != 1:
            continue
        if len(exact := numbers[rounded.numpy().item()]) == 1:
            content = np.full(rounded.numpy().shape, next(iter(exact)), np.float64)
            constant = ir.node("Constant", [], {"value": ir.tensor(content)})
            cast.prepend(constant)
            cast.replace_input_with(0, constant.outputs[0])


def _casts_to_double(node: ir.Node) -> bool:
    if node.op_type == "CastLike":
        return node.inputs[1] is not None and node.inputs[1].dtype == ir.DataType.DOUBLE
    return node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.DOUBLE
