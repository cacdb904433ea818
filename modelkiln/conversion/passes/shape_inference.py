"""Infer and declare shapes."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from modelkiln.conversion.core.shape_walk import ShapeWalk
from modelkiln.conversion.sources.interface import Shapes, Tensors

BATCH = "batch"


def infer_shapes(model: ir.Model, inputs: Shapes) -> None:
    """Give the inputs these shapes, and derive the others afresh: old annotations may hold another batch."""
    forget_shapes(model, inputs)
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)


def forget_shapes(model: ir.Model, inputs: Shapes) -> None:
    for value in model.graph.inputs:
        if value.name in inputs:
            value.shape = ir.Shape(inputs[str(value.name)])
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    for body in model.graph.subgraphs():
        for value in body.inputs:
            if value.shape is not None:
                value.shape = ir.Shape([size if size == 1 and len(value.shape) == 1 else None for size in value.shape])


def complete_ranks(model: ir.Model, sizes: Mapping[str, Sequence[int]]) -> None:
    """Inference loses the rank behind a computed reshape. A walk at any one set of sizes finds it."""
    lacking = [value for node in model.graph for value in node.outputs if value.name and value.shape is None]
    if not lacking:
        return
    walk = ShapeWalk(model, sizes)
    for node in model.graph:
        walk.step(node)
    for value in lacking:
        if (found := walk.sizes(value)) is not None:
            value.shape = ir.Shape([None] * len(found))


def declare_outputs(
    model: ir.Model, exported: dict[str, ir.Shape | None], seen: Sequence[tuple[int | None, Tensors]], batch_symbol: str
) -> None:
    """Complete the outputs' shapes, and state nothing that a run of the original contradicts.

    `exported` has the shapes that the exporter claimed; `seen` has the batch size and outputs of each trial.
    """
    symbols = {str(size) for value in model.graph.inputs for size in value.shape or () if not isinstance(size, int)}
    for value in model.graph.outputs:
        name = str(value.name)
        runs = [(batch, outputs[name].shape) for batch, outputs in seen]
        claims = [claim for claim in (value.shape, exported.get(name)) if claim is not None]
        rank = len(runs[0][1]) if runs else len(claims[0]) if claims else 0
        value.shape = ir.Shape(
            [
                _dimension(
                    [claim[axis] for claim in claims if len(claim) == rank],
                    {(batch, shape[axis]) for batch, shape in runs if len(shape) == rank},
                    symbols,
                    batch_symbol,
                )
                or f"{name.removesuffix(':0')}_dim{axis}"
                for axis in range(rank)
            ]
        )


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
