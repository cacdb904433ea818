"""Generated graphs with the batch baked in. Each step is also done in NumPy, on any batch."""

import math
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from tests.onnx_models import saved
from tests.support import assert_close, convert, noise

SEEDED = settings(max_examples=24, derandomize=True, deadline=None, database=None)
SIZES = st.sampled_from([2, 3, 4])  # The batch is drawn from these too, so it often equals another size.


class Chain:
    """`example` runs at the baked batch and `wanted` at another. Both have the batch at `axis`."""

    def __init__(self, batch, other_batch, sizes):
        self.shape = [batch, *sizes]
        self.input = noise(other_batch, *sizes)
        self.example, self.wanted, self.axis = np.zeros(self.shape, np.float32), self.input, 0
        self.nodes, self.weights, self.last = [], [], "x"

    def add(self, operator, *constants, **attributes):
        names = [f"c{len(self.weights) + number}" for number in range(len(constants))]
        self.weights += [numpy_helper.from_array(array, name) for array, name in zip(constants, names, strict=True)]
        result = f"t{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(operator, [self.last, *names], [result], f"n{len(self.nodes)}", **attributes)
        )
        self.last = result

    def apply(self, function):
        self.example, self.wanted = function(self.example), function(self.wanted)

    def other_axis(self, draw):
        return draw(st.sampled_from([axis for axis in range(self.example.ndim) if axis != self.axis]))

    def transpose(self, draw):
        order = draw(st.permutations(range(self.example.ndim)))
        self.add("Transpose", perm=order)
        self.apply(lambda array: array.transpose(order))
        self.axis = order.index(self.axis)

    def through_a_matrix(self, draw):
        """The batch is merged with all the axes but the last, and split out again."""
        if self.axis == self.example.ndim - 1:
            return
        *rows, features = self.example.shape
        weights = noise(features, draw(SIZES), seed=len(self.nodes)) / 2
        self.add("Reshape", np.int64([draw(st.sampled_from([-1, math.prod(rows)])), features]))
        self.add("MatMul", weights)
        self.add("Reshape", np.int64([*rows, weights.shape[1]]))
        self.apply(lambda array: array @ weights)

    def rows_of_a_constant(self, draw, join):
        axis = self.other_axis(draw)
        one = noise(
            *(1 if at == self.axis else size for at, size in enumerate(self.example.shape)), seed=len(self.nodes)
        )
        baked = np.broadcast_to(one, self.example.shape).copy()
        self.add("Concat", baked, axis=axis) if join else self.add("Add", baked)
        self.apply(
            lambda array: np.concatenate([array, np.broadcast_to(one, array.shape)], axis) if join else array + one
        )

    def add_rows(self, draw):
        self.rows_of_a_constant(draw, join=False)

    def join_rows(self, draw):
        self.rows_of_a_constant(draw, join=True)

    def slice_all_rows(self, draw):
        axis = self.other_axis(draw)
        ends = [max(size - 1, 2) if at == axis else size for at, size in enumerate(self.example.shape)]
        self.add("Slice", np.zeros(len(ends), np.int64), np.int64(ends))
        self.apply(lambda array: array.take(range(ends[axis]), axis))

    def mean_and_expand(self, draw):
        axis, shape = self.other_axis(draw), self.example.shape
        self.add("ReduceMean", axes=[axis])
        self.add("Expand", np.int64(shape))
        self.apply(lambda array: np.broadcast_to(array.mean(axis, keepdims=True), array.shape))

    def convert(self, **options):
        ends = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
            for name, shape in (("x", self.shape), (self.last, self.example.shape))
        ]
        graph = helper.make_graph(self.nodes, "g", ends[:1], ends[1:], self.weights)
        with tempfile.TemporaryDirectory() as folder:
            result = convert(
                saved(Path(folder), helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])), **options
            )
            return result, None if result.error else result.only_output(self.input)


STEPS = [
    Chain.transpose,
    Chain.through_a_matrix,
    Chain.add_rows,
    Chain.join_rows,
    Chain.slice_all_rows,
    Chain.mean_and_expand,
]


@st.composite
def chains(draw):
    chain = Chain(
        draw(st.sampled_from([1, 2, 3, 4])),
        draw(st.sampled_from([5, 7])),
        draw(st.lists(SIZES, min_size=1, max_size=3)),
    )
    chain.add("Identity")
    for step in draw(st.lists(st.sampled_from(STEPS), min_size=2, max_size=6)):
        step(chain, draw)
    return chain


@SEEDED
@given(chains())
def test_a_graph_that_keeps_rows_apart_comes_back_right_at_any_batch(chain):
    result, output = chain.convert(dynamic_batch=True)
    assert result.passed().report.outputs[0].shape[chain.axis] == "batch"
    assert_close(output, chain.wanted, 1e-4)


@SEEDED
@given(chains())
def test_it_can_be_given_another_fixed_batch(chain):
    result, output = chain.convert(inputs=[{"name": "x", "shape": list(chain.input.shape)}])
    assert result.passed().report.outputs[0].shape == list(chain.wanted.shape)
    assert_close(output, chain.wanted, 1e-4)


@settings(SEEDED, max_examples=10)
@given(chains())
def test_a_graph_that_mixes_rows_is_never_freed(chain):
    chain.add("Softmax", axis=chain.axis)
    result, _ = chain.convert(dynamic_batch=True)
    result.failed("invalid_options", f"Softmax at {chain.nodes[-1].name} mixes")
