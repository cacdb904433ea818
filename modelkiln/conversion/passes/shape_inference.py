"""Infer and declare shapes."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from modelkiln.conversion.core.data_flow import DataFlow
from modelkiln.conversion.core.shape_walk import ShapeWalk
from modelkiln.conversion.core.tensors import Shapes
from modelkiln.conversion.core.trial import Call
from modelkiln.conversion.passes.onnx_inference import OnnxInferencePass


class ResetShapesPass(ir.passes.InPlacePass):
    """Give the inputs these shapes, and forget those of all other tensors, which may hold another batch size."""

    def __init__(self, inputs: Shapes | None = None) -> None:
        self._inputs = inputs or {}

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        for value in model.graph.inputs:
            if value.name in self._inputs:
                value.shape = ir.Shape(self._inputs[str(value.name)])
        for node in model.graph.all_nodes():
            for value in node.outputs:
                value.shape = None
        for value in (value for body in model.graph.subgraphs() for value in body.inputs):
            if value.shape is not None:
                value.shape = ir.Shape([size if size == 1 and len(value.shape) == 1 else None for size in value.shape])
        return ir.passes.PassResult(model, modified=True)


class InferShapesPass(ir.passes.Sequential):
    """Give the inputs these shapes, and derive all others afresh."""

    def __init__(self, inputs: Shapes | None = None) -> None:
        super().__init__(ResetShapesPass(inputs), OnnxInferencePass())


class CompleteRanksPass(ir.passes.InPlacePass):
    """Find the ranks that inference loses behind a computed reshape, by walking the graph at one set of sizes."""

    def __init__(self, sizes: Mapping[str, Sequence[int]]) -> None:
        self._sizes = sizes

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        lacking = [value for node in model.graph for value in node.outputs if value.name and value.shape is None]
        if not lacking:
            return ir.passes.PassResult(model, modified=False)
        # Behind a Squeeze of whichever axes are 1, the rank changes with the sizes.
        varying = DataFlow(model).downstream(node.outputs[0] for node in model.graph if _squeezes_free_axes(node))
        lacking = [value for value in lacking if value not in varying]
        if lacking:
            walk = ShapeWalk(model, self._sizes)
            for node in model.graph:
                walk.step(node)
            for value in lacking:
                if (found := walk.sizes(value)) is not None:
                    value.shape = ir.Shape([None] * len(found))
        return ir.passes.PassResult(model, modified=bool(lacking))


def _squeezes_free_axes(node: ir.Node) -> bool:
    if node.op_type != "Squeeze" or any(node.inputs[1:]) or "axes" in node.attributes:
        return False
    return any(value is not None and value.shape is not None and not value.shape.is_static() for value in node.inputs)


class DeclareOutputShapesPass(ir.passes.InPlacePass):
    """Complete the outputs' shapes, stating nothing that one of the original's `calls` contradicts.

    The outputs in `state` get the shapes given there, since the original does not show them.
    """

    def __init__(
        self, exported: Mapping[str, ir.Shape | None], calls: Sequence[Call], batch_symbol: str, state: Shapes
    ) -> None:
        self._exported, self._calls, self._batch_symbol, self._state = exported, calls, batch_symbol, state

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        sizes = (size for value in model.graph.inputs for size in value.shape or ())
        symbols = {str(size) for size in sizes if not isinstance(size, int)}
        for value in model.graph.outputs:
            name = str(value.name)
            if name in self._state:
                value.shape = ir.Shape(self._state[name])
                continue
            runs = [(call.batch, call.expected[name].shape) for call in self._calls]
            claims = [claim for claim in (value.shape, self._exported.get(name)) if claim is not None]
            rank = len(runs[0][1]) if runs else len(claims[0]) if claims else 0
            value.shape = ir.Shape(
                [
                    _dimension(
                        [claim[axis] for claim in claims if len(claim) == rank],
                        {(batch, shape[axis]) for batch, shape in runs if len(shape) == rank},
                        symbols,
                        self._batch_symbol,
                    )
                    or f"{name.removesuffix(':0')}_dim{axis}"
                    for axis in range(rank)
                ]
            )
        return ir.passes.PassResult(model, modified=True)


def _dimension(
    claims: list[int | ir.SymbolicDim], runs: set[tuple[int | None, int]], symbols: set[str], batch_symbol: str
) -> int | str | None:
    if len(runs) > 1 and all(batch == size for batch, size in runs):
        return batch_symbol
    for claim in claims:
        if isinstance(claim, int) and all(size == claim for _, size in runs):
            return claim
        if str(claim) in symbols:
            return str(claim)
    return None
