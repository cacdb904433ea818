"""Make real casts of a script's int() and float(), which the exporter erases."""

from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.analysis.script_reader import is_compiled

_DTYPES = {"aten::Int": torch.int64, "aten::Float": torch.float32}


def spell_out_number_casts(graph: Any, has_traced_code: bool) -> None:
    """A trace has such nodes too, but only around sizes."""
    for kind, dtype in _DTYPES.items():
        for node in [node for node in graph.findAllNodes(kind) if not has_traced_code or is_compiled(node)]:
            source = node.inputsAt(0)
            if source.type().kind() not in ("BoolType", "FloatType", "IntType", "NumberType", "TensorType"):
                continue
            with graph.insert_point_guard(node):
                if not isinstance(source.type(), torch.TensorType):
                    source = _tensor_from(graph, "prim::NumToTensor", [source])
                settings = [graph.insertConstant(each) for each in (dtype, False, False, None)]
                cast = _tensor_from(graph, "aten::to", [source, *settings])
                number = graph.insertNode(graph.create(kind, [cast])).output()
            number.setType(node.output().type())
            node.output().replaceAllUsesWith(number)
            node.destroy()


def _tensor_from(graph: Any, kind: str, inputs: list[Any]) -> Any:
    return graph.insertNode(graph.create(kind, inputs)).output().setType(torch.TensorType.get())
