"""Stand-ins of plain TensorFlow operators for cuDNN's recurrent layers, which have no kernel on a CPU.

Like the kernel, they take every size from their operands as they run, whereas the export works those out beforehand.
"""

from functools import cache
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from modelkiln.conversion.sources.tensorflow.graph.reading.cudnn import CUDNN_LAYERS, GATE_COUNTS
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, definition, make_node
from modelkiln.conversion.sources.tensorflow.graph.structure.splicing import rewrite_each

Tensor = Any  # TensorFlow ships no type information.


class _Form(NamedTuple):
    """What one stand-in is traced for."""

    operator: str
    dtype: int
    mode: bytes
    directions: int
    is_time_major: bool
    projects: bool


def use_stand_ins(graph: Graph) -> None:
    """Replace each layer with a call of a function that has the same operands and results."""

    def replace(scope: Scope, node: Node) -> None:
        attributes, is_v3 = node.attr, node.op == "CudnnRNNV3"
        directions = 2 if attributes["direction"].s == b"bidirectional" else 1
        is_time_major, projects = not is_v3 or attributes["time_major"].b, is_v3 and attributes["num_proj"].i > 0
        form = _Form(node.op, attributes["T"].type, attributes["rnn_mode"].s, directions, is_time_major, projects)
        stand_in, *loops = _functions(form)
        graph.functions |= {function.signature.name: function for function in (stand_in, *loops)}
        scope.nodes[node.name] = make_node(node.name, stand_in.signature.name, node.input)

    rewrite_each(graph, CUDNN_LAYERS, replace, only_reached=True)


@cache
def _functions(form: _Form) -> list[Any]:
    """The stand-in, and then the functions that it calls."""
    operator = definition(form.operator)

    def cudnn_stand_in(*operands: Tensor) -> list[Tensor]:
        # The kernel sums half-precision numbers in float32.
        reals = [tf.cast(each, tf.float64 if form.dtype == tf.float64 else tf.float32) for each in operands[:4]]
        results = [tf.cast(each, form.dtype) for each in _layers(form, *reals, *operands[4:])]
        return results + [tf.zeros([0], each.type or form.dtype) for each in operator.output_arg[len(results) :]]

    specs = [tf.TensorSpec(None, each.type or form.dtype) for each in operator.input_arg]
    traced = tf.function(cudnn_stand_in, autograph=False).get_concrete_function(*specs)
    stand_in = FunctionDef()
    stand_in.CopyFrom(traced.function_def)
    # Within a function, other nodes know a result by its name.
    for result, own in zip(stand_in.signature.output_arg, operator.output_arg, strict=True):
        stand_in.ret[own.name], result.name = stand_in.ret.pop(result.name), own.name
    return [stand_in, *traced.graph.as_graph_def().library.function]


def _layers(form: _Form, x: Tensor, h: Tensor, c: Tensor, params: Tensor, lengths: Tensor = None) -> list[Tensor]:
    """The last layer's sequence, and the last states of all."""
    x = tf.ensure_shape(x, [None] * 3)
    x, c = x if form.is_time_major else tf.transpose(x, [1, 0, 2]), c if form.mode == b"lstm" else h
    steps, batch, gates = tf.shape(x)[0], tf.shape(x)[1], GATE_COUNTS[form.mode]
    lengths = tf.fill([batch], steps) if lengths is None else tf.reshape(lengths, [batch])
    tf.debugging.Assert(tf.reduce_all((lengths >= 0) & (lengths <= steps)), ["A length is outside the sequence."])
    # The kernel reads the states layer by layer even where their shape has the batch first.
    width, units = tf.shape(h)[2], tf.shape(c)[2]
    first_h, first_c = tf.reshape(h, [-1, batch, width]), tf.reshape(c, [-1, batch, units])
    count = tf.shape(first_h)[0]
    weights, biases = tf.split(params, [-1, count * 2 * gates * units])
    biases = tf.reshape(biases, [count, 2, gates * units])

    def layer(number: Tensor, x: Tensor, weights: Tensor, last_h: Tensor, last_c: Tensor) -> list[Tensor]:
        sequences = []
        for direction in range(form.directions):
            shapes = [(gates * units, tf.shape(x)[2]), (gates * units, width), *[(width, units)] * form.projects]
            *parts, weights = tf.split(weights, [*(rows * columns for rows, columns in shapes), -1])
            matrices = [tf.transpose(tf.reshape(part, shape)) for part, shape in zip(parts, shapes, strict=True)]
            at = number + direction
            own = tf.reverse_sequence(x, lengths, 0, 1) if direction else x
            sequence, h, c = _one_direction(form.mode, own, lengths, first_h[at], first_c[at], matrices, biases[at])
            sequences.append(tf.reverse_sequence(sequence, lengths, 0, 1) if direction else sequence)
            last_h, last_c = tf.concat([last_h, [h]], 0), tf.concat([last_c, [c]], 0)
        return [number + form.directions, tf.concat(sequences, 2), weights, last_h, last_c]

    start = [tf.constant(0), x, weights, first_h[:0], first_c[:0]]
    _, y, unused, last_h, last_c = _loop(layer, start, count)
    tf.debugging.Assert(tf.size(unused) == 0, ["The layer has more parameters than its sizes account for."])
    y = y if form.is_time_major else tf.transpose(y, [1, 0, 2])
    return [y, tf.reshape(last_h, tf.shape(h)), *[tf.reshape(last_c, tf.shape(c))] * (form.mode == b"lstm")]


def _one_direction(
    mode: bytes, x: Tensor, lengths: Tensor, h: Tensor, c: Tensor, matrices: list[Tensor], biases: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Past an example's length, its results are zeros and its state stays."""

    def step(time: Tensor, h: Tensor, c: Tensor, results: Any) -> list[Any]:
        new_h, new_c = _cell(mode, x[time] @ matrices[0] + biases[0], h @ matrices[1] + biases[1], h, c)
        new_h = new_h @ matrices[2] if matrices[2:] else new_h
        is_within = (time < lengths)[:, None]
        results = results.write(time, tf.where(is_within, new_h, tf.zeros_like(new_h)))
        return [time + 1, tf.where(is_within, new_h, h), tf.where(is_within, new_c, c), results]

    steps = tf.shape(x)[0]
    _, h, c, results = _loop(step, [tf.constant(0), h, c, tf.TensorArray(x.dtype, steps)], steps)
    return results.stack(), h, c


def _cell(mode: bytes, from_x: Tensor, from_h: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    if mode == b"lstm":
        admit, forget, new, emit = tf.split(from_x + from_h, 4, axis=1)
        c = tf.sigmoid(forget) * c + tf.sigmoid(admit) * tf.tanh(new)
        return tf.sigmoid(emit) * tf.tanh(c), c
    if mode == b"gru":
        (reset_x, keep_x, new_x), (reset_h, keep_h, new_h) = (tf.split(each, 3, axis=1) for each in (from_x, from_h))
        keep = tf.sigmoid(keep_x + keep_h)
        return keep * h + (1 - keep) * tf.tanh(new_x + tf.sigmoid(reset_x + reset_h) * new_h), c
    return (tf.nn.relu if mode == b"rnn_relu" else tf.tanh)(from_x + from_h), c


def _loop(body: Any, start: list[Any], end: Tensor) -> Any:
    """Loop until the first variable reaches `end`. The others may change their shape."""
    shapes = [tf.TensorShape([]), *[tf.TensorShape(None)] * (len(start) - 1)]
    return tf.while_loop(lambda counter, *_: counter < end, body, start, shape_invariants=shapes)
