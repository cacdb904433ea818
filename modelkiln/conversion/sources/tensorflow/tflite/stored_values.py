"""Pass between the integers that a quantised tensor stores and the real numbers that they stand for.

tf2onnx dequantises each quantised operand and quantises each such result, so an operator sees only real numbers.
"""

from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer
from modelkiln.conversion.sources.tensorflow.tflite.editing import Editor


class Grid(NamedTuple):
    """A tensor's quantisation. The integer q stands for step * (q - zero), and lies between `low` and `high`."""

    step: float
    zero: float
    low: float
    high: float


def grid_of(tensor: Any) -> Grid | None:
    if not (step := flatbuffer.step_of(tensor)):
        return None
    limits, zeros = np.iinfo(flatbuffer.NUMPY_TYPES[tensor.type]), flatbuffer.numbers(tensor.quantization.zeroPoint)
    return Grid(step, float(zeros[0] if zeros else 0), float(limits.min), float(limits.max))


def unquantised(editor: Editor, number: int) -> int:
    """A tensor with the same stored values and no quantisation."""
    tensor = editor.subgraph.tensors[number]
    if not (grid := grid_of(tensor)):
        return number
    plain = editor.tensor(tensor.type, flatbuffer.sizes_of(tensor))
    editor.custom("ToSteps", [number], [plain], **grid._asdict())
    return plain


def copy_stored(editor: Editor, source: int, result: int | None = None) -> int:
    """Copy the stored values as LiteRT does into and out of a variable, whatever the result's quantisation is."""
    tensors = editor.subgraph.tensors
    result = editor.tensor_like(tensors[source]) if result is None else result
    grid = grid_of(tensors[result])
    if grid == grid_of(tensors[source]):
        return editor.builtin("CAST", source, result=result)
    if not grid:
        return editor.builtin("CAST", unquantised(editor, source), result=result)
    editor.custom("FromSteps", [unquantised(editor, source)], [result], **grid._asdict())
    return result


def has_sixteen_bits(tensor: Any) -> bool:
    return bool(tensor.type == schema.TensorType.INT16 and flatbuffer.step_of(tensor))


def spell_out_sixteen_bits(model: Any) -> None:
    """Round sixteen-bit tensors with arithmetic. QuantizeLinear takes them only at opsets that tf2onnx lacks."""
    for subgraph in model.subgraphs:
        grids = {number: grid_of(each) for number, each in enumerate(subgraph.tensors) if has_sixteen_bits(each)}
        wide = {number: grid for number, grid in grids.items() if grid}
        for kind, operator in flatbuffer.operators_in(model, subgraph):
            if kind not in flatbuffer.CONTROL and wide.keys() & {*operator.inputs, *operator.outputs}:
                _in_real_numbers(Editor(model, subgraph, operator), kind, wide)
        ends = {*flatbuffer.numbers(subgraph.inputs), *flatbuffer.numbers(subgraph.outputs)}
        rounded = {
            operator.outputs[0] for kind, operator in flatbuffer.operators_in(model, subgraph) if kind == "ToSteps"
        }
        for number in (number for number in wide if not flatbuffer.is_constant(model, subgraph.tensors[number])):
            subgraph.tensors[number].quantization = None
            if number in rounded - ends:  # TensorRT has no int16, and float32 holds each exactly.
                subgraph.tensors[number].type = flatbuffer.FLOAT32


def _in_real_numbers(editor: Editor, kind: str, wide: dict[int, Grid]) -> None:
    """Make the operator at the editor's place take and give float32 where it has the `wide` tensors."""
    operator, tensors = editor.place, editor.subgraph.tensors

    def operand(number: int) -> int:
        if number < 0 or not flatbuffer.step_of(tensor := tensors[number]):
            return number
        if flatbuffer.is_constant(editor.model, tensor):
            return number if tensor.type in flatbuffer.EIGHT_BIT else _dequantised_constant(editor, tensor)
        if number not in wide:
            return number
        real = editor.tensor(shape=flatbuffer.sizes_of(tensor))
        editor.custom("FromSteps", [number], [real], **wide[number]._asdict())
        return real

    operator.inputs = [operand(number) for number in flatbuffer.numbers(operator.inputs)]
    outputs, after = flatbuffer.numbers(operator.outputs), editor.after_place()
    operator.outputs = [
        editor.tensor(shape=flatbuffer.sizes_of(tensors[number])) if number in wide else number for number in outputs
    ]
    for real, number in zip(operator.outputs, outputs, strict=True):
        if number in wide:
            after.custom("ToSteps", [real], [number], **wide[number]._asdict())
    if kind in ("QUANTIZE", "DEQUANTIZE"):
        editor.builtin("CAST", operator.inputs[0], result=operator.outputs[0])
        editor.remove_place()


def _dequantised_constant(editor: Editor, tensor: Any) -> int:
    """A float32 copy of a sixteen-bit constant or of a bias. Both are symmetric, with one step or one a channel."""
    shape, steps = flatbuffer.numbers(tensor.shape), np.asarray(tensor.quantization.scale, np.float64)
    if len(steps) > 1:
        axis = min(tensor.quantization.quantizedDimension, len(shape) - 1)
        steps = steps.reshape([-1] + [1] * (len(shape) - axis - 1))
    values = flatbuffer.values_of(editor.model, tensor).reshape(shape) * steps
    return editor.number_of(values.astype(np.float32).reshape(shape))
