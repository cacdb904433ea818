"""Inputs whose first axes are free: those that must be equal share the batch, and the others do not."""

import numpy as np
import pytest
import tensorflow as tf

from tests.conversion.graphs import new_graph, placeholder, save_frozen
from tests.support import assert_close, convert, noise


@pytest.fixture
def retrieval(tmp_path):
    with new_graph() as session:
        gallery, queries = (placeholder(None, 4, name=name) for name in ("gallery", "queries"))
        weights, prior = (placeholder(None, 1, name=name) for name in ("weights", "prior"))
        scores = tf.matmul(queries * weights, gallery + prior, transpose_b=True)
        return save_frozen(session, tmp_path, tf.identity(scores, "y"))


def first_axes(result):
    return {spec.name.removesuffix(":0"): spec.shape[0] for spec in result.report.inputs}


def test_independent_first_axes_get_symbols_of_their_own(retrieval):
    result = convert(retrieval).passed()
    assert first_axes(result) == {
        "gallery": "gallery_dim0",
        "prior": "gallery_dim0",
        "queries": "batch",
        "weights": "batch",
    }
    assert result.report.outputs[0].shape == ["batch", "gallery_dim0"]
    feed = {"gallery:0": noise(7, 4), "prior:0": noise(7, 1), "queries:0": noise(2, 4), "weights:0": noise(2, 1)}
    assert_close(result.only_output(**feed), (noise(2, 4) * noise(2, 1)) @ (noise(7, 4) + noise(7, 1)).T)


def test_samples_may_have_other_counts_for_each(retrieval):
    samples = {"gallery": noise(7, 4), "prior": noise(7, 1), "queries": noise(20, 4), "weights": noise(20, 1)}
    assert first_axes(convert(retrieval, samples).passed())["gallery"] == "gallery_dim0"


def test_a_size_for_one_does_not_fix_the_other(tmp_path):
    with new_graph() as session:
        scores = tf.matmul(placeholder(None, 4, name="a"), placeholder(None, 4, name="b"), transpose_b=True)
        path = save_frozen(session, tmp_path, tf.identity(scores, "y"))
    assert first_axes(convert(path, inputs="a:0[1,4],b:0").passed()) == {"a": 1, "b": "b_dim0"}
    assert first_axes(convert(path, inputs="a:0,b:0[5,4]").passed()) == {"a": "batch", "b": 5}


def test_inputs_that_meet_row_by_row_share_the_batch(tmp_path):
    with new_graph() as session:
        y = placeholder(None, 4, name="a") * placeholder(None, 1, name="b")
        path = save_frozen(session, tmp_path, tf.identity(y, "y"))
    result = convert(path).passed()
    assert (first_axes(result), result.report.independent_rows) == ({"a": "batch", "b": "batch"}, True)
    assert_close(result.only_output(noise(3, 4), np.ones((3, 1), np.float32)), noise(3, 4))
