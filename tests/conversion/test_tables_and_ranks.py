"""Tables, quantisers, ranks and arrays: a few settings of the sweep, their forms, and what the trials reach."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.sources.tensorflow.exporter.repairs import HANDLERS, lookup, selection
from modelkiln.conversion.sources.tensorflow.graph.reading.graph_def import graph_from_proto
from modelkiln.conversion.sources.tensorflow.graph.reading.tables import Table
from modelkiln.conversion.sources.tensorflow.graph.running.session import Session
from tests.support import assert_close, checked, convert, noise
from tests.sweep.cases import CASES

SETTINGS = """
    table-in-a-loop-v2 string-lower-looked-up string-rows columns-strings-embedding-mean-in-a-graph
    keras3-integers-count-three-unknown-as-keras qdq-2-unsigned-HALF_TO_EVEN quantise-qint8-SCALED
    any-rank-transpose-last-two sized-deconv-depthwise-SAME-1-computed array-growing-from-an-input-v2
"""
VOCABULARY = list(range(7, 7000, 70))
BOUNDARIES = [20000.0 + 500 * step for step in range(20)]


@pytest.mark.parametrize("name", SETTINGS.split())
def test_the_setting_is_right(name):
    assert CASES[name].judge() == ("right", "")


@pytest.fixture(scope="module")
def tabular(tmp_path_factory):
    kind, income = tf_keras.Input([1], dtype="int64"), tf_keras.Input([1])
    known = tf_keras.layers.IntegerLookup(vocabulary=VOCABULARY, num_oov_indices=3, output_mode="multi_hot")(kind)
    path = tmp_path_factory.mktemp("tabular") / "model.h5"
    tf_keras.Model([kind, income], [known, tf_keras.layers.Discretization(BOUNDARIES)(income)]).save(path)
    return path


def test_tensorrt_builds_an_integer_vocabulary(tabular):
    built = checked(tabular)
    assert built.error is None, built.error
    assert built.report.readiness.obstacles == []


def _lose_one_key(monkeypatch):
    read = lookup._table
    monkeypatch.setattr(
        lookup, "_table", lambda site: Table(*(np.delete(each, 61) for each in vars(read(site)).values()))
    )


def _swap_two_unknown_buckets(monkeypatch):
    def remainder(site):
        site.becomes(site.op("Gather", np.array([0, 2, 1]), site.op("Mod", *site.inputs)))

    monkeypatch.setitem(HANDLERS, "FloorMod", remainder)


def _move_one_boundary_by_a_step(monkeypatch):
    def bucketize(site):
        site.node.set_attr("boundaries", [each + 0.002 * (each == BOUNDARIES[13]) for each in BOUNDARIES])
        selection.bucketize(site)

    monkeypatch.setitem(HANDLERS, "Bucketize", bucketize)


@pytest.mark.parametrize("spoil", [_lose_one_key, _swap_two_unknown_buckets, _move_one_boundary_by_a_step])
def test_the_trials_find_one_wrong_entry(tabular, monkeypatch, spoil):
    spoil(monkeypatch)
    convert(tabular, optimize=False).failed("validation_failed", "does not match")


def test_quantised_layers_stay_exact_with_a_range_for_each_channel(tmp_path):
    """TensorFlow refuses a range for each channel in V4, so the expected values come from each channel alone."""
    kernel, matrix, x = noise(3, 3, 8, 4), noise(4, 3), noise(2, 5, 5, 8, seed=1) * 2
    limits = np.abs(kernel).max((0, 1, 2))

    def rounded(values, limit, **settings):
        return tf.raw_ops.QuantizeAndDequantizeV4(
            input=values, input_min=-limit, input_max=limit, range_given=True, narrow_range=True, **settings
        )

    def layers(image, rounded_kernel):
        features = tf.nn.conv2d(rounded(image, 3.0), rounded_kernel, 1, "SAME")
        return rounded(features, 9.0) @ rounded(matrix, 1.0)

    with tf.Graph().as_default() as graph:
        layers(tf.compat.v1.placeholder(tf.float32, [None, 5, 5, 8], "x"), rounded(kernel, limits, axis=3))
    (tmp_path / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    result = convert(tmp_path / "model.pb").passed()
    expected = layers(x, tf.stack([rounded(kernel[..., at], limits[at]) for at in range(4)], 3))
    assert_close(result.only_output(x), expected, 1e-4)
    assert result.report.readiness.obstacles == []


@pytest.mark.parametrize("sizes", [[1, -8, 8, 2], [1, 8, 8, -2], [2, 8, 8, 2], [1, 9, 8, 2]])
def test_impossible_sizes_never_reach_a_transposed_convolution(sizes):
    """With oneDNN, which TensorFlow uses on some processors, its kernel would abort the process."""
    with tf.Graph().as_default() as graph:
        wanted = tf.compat.v1.placeholder(tf.int32, [4], "sizes")
        tf.nn.conv2d_transpose(noise(1, 4, 4, 3), noise(3, 3, 2, 3), wanted, 2, name="y")
    session = Session(graph_from_proto(graph.as_graph_def()), 60)
    assert session.run(["y:0"], {"sizes:0": np.int32([1, 7, 8, 2])})[0].shape == (1, 7, 8, 2)
    with pytest.raises(RunError, match="guarded_sizes"):
        session.run(["y:0"], {"sizes:0": np.int32(sizes)})
