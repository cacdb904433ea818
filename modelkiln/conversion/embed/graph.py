"""Write a recipe for pictures as ONNX nodes in front of a model's input."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from modelkiln.conversion.core.graph_editor import GraphEditor, Operand
from modelkiln.conversion.preprocessing.picture_input import PictureInput
from modelkiln.conversion.preprocessing.recipe import Recipe

_SIDES = ("picture_height", "picture_width")
_CHANNELS_FIRST, _CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]
_PILLOWS_CUBIC = -0.5


class EmbedRecipePass(ir.passes.FunctionalPass):
    """Make an input take uint8 pictures with their channels last, in RGB or grey. It keeps its name and its batch.

    With `alone`, the model is cut off behind the new nodes, so that they can be checked by themselves.
    """

    def __init__(self, target: PictureInput, *, alone: bool = False) -> None:
        assert target.recipe
        self._target, self._recipe, self._alone = target, target.recipe, alone

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        model, name, recipe = model.clone(), self._target.spec.name, self._recipe
        graph, nodes = model.graph, _Nodes(model)
        old = next(value for value in graph.inputs if value.name == name)
        assert old.shape is not None and old.dtype
        sizes = dict(zip(self._target.axes, old.shape, strict=True))
        sides = _SIDES if recipe.resize or recipe.crop else (sizes["h"], sizes["w"])
        pictures = ir.val(name, ir.DataType.UINT8, ir.Shape([sizes["n"], *sides, len(recipe.mode)]))
        values = nodes.add("Transpose", pictures, perm=_CHANNELS_FIRST)
        values = _cropped(_resized(values, recipe, nodes), recipe, nodes)
        values = self._laid_out(_scaled(values, recipe, old.dtype, nodes), nodes)
        values.type, values.shape = old.type, old.shape
        graph.insert_before(graph[0], nodes.made)
        old.replace_all_uses_with(values, replace_graph_outputs=True)
        graph.inputs[graph.inputs.index(old)] = pictures
        if self._alone:
            graph.outputs[:], graph.inputs[:] = [values], [pictures]
            RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, modified=True)

    def _laid_out(self, values: ir.Value, nodes: "_Nodes") -> ir.Value:
        if self._target.axes == "nhw":
            return nodes.add("Squeeze", values, [1])
        return nodes.add("Transpose", values, perm=_CHANNELS_LAST) if self._target.axes == "nhwc" else values


class _Nodes:
    def __init__(self, model: ir.Model) -> None:
        self._editor, self.made = GraphEditor(model, "preprocess"), list[ir.Node]()

    def add(self, operator: str, *operands: Operand | None, **attributes: object) -> ir.Value:
        self.made.append(self._editor.node(operator, *operands, **attributes))
        return self.made[-1].outputs[0]


def _resized(values: ir.Value, recipe: Recipe, nodes: _Nodes) -> ir.Value:
    """Resize in eight bits with a filter that widens as the picture shrinks, which is what Pillow does."""
    if not recipe.resize:
        return values
    wanted: Operand = list(recipe.resize)
    if len(recipe.resize) == 1:
        sides = nodes.add("Shape", values, start=2)
        wanted = nodes.add("Div", nodes.add("Mul", sides, wanted), nodes.add("ReduceMin", sides))
    sizes = nodes.add("Concat", nodes.add("Shape", values, end=2), wanted, axis=0)
    kernel = (
        {"mode": "cubic", "cubic_coeff_a": _PILLOWS_CUBIC} if recipe.interpolation == "bicubic" else {"mode": "linear"}
    )
    return nodes.add("Resize", values, None, None, sizes, antialias=1, exclude_outside=1, **kernel)


def _cropped(values: ir.Value, recipe: Recipe, nodes: _Nodes) -> ir.Value:
    """Keep the centre. A negative padding crops, and a positive one gives a small picture its border."""
    if not recipe.crop:
        return values
    margins = nodes.add("Sub", nodes.add("Shape", values, start=2), list(recipe.crop))
    halves = nodes.add("Mul", nodes.add("Cast", margins, to=ir.DataType.FLOAT), np.array(0.5, np.float32))
    first = nodes.add("Cast", nodes.add("Round" if recipe.rounds_to_even else "Floor", halves), to=ir.DataType.INT64)
    pads = nodes.add("Concat", [0, 0], nodes.add("Neg", first), [0, 0], nodes.add("Sub", first, margins), axis=0)
    return nodes.add("Pad", values, pads)


def _scaled(values: ir.Value, recipe: Recipe, dtype: ir.DataType, nodes: _Nodes) -> ir.Value:
    if recipe.channels == "bgr":
        values = nodes.add("Gather", values, [2, 1, 0], axis=1)
    values = nodes.add("Cast", values, to=ir.DataType.FLOAT)
    for operator, numbers, neutral in (("Mul", recipe.factors, 1), ("Add", recipe.offsets, 0)):
        if (numbers != neutral).any():
            values = nodes.add(operator, values, numbers.astype(np.float32).reshape(-1, 1, 1))
    values = values if dtype.is_floating_point() else nodes.add("Round", values)
    return values if dtype == ir.DataType.FLOAT else nodes.add("Cast", values, to=dtype)
