"""A conversion's cost follows the model's size. These count bytes, files and runs; the benchmarks measure time."""

import gc
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from modelkiln.contract.options import ValidationOptions
from modelkiln.contract.steps import TRIALS, StepLimits
from modelkiln.conversion.build import validated_model, validation
from modelkiln.conversion.check.difference import Allowance, compare, wrong_places
from modelkiln.conversion.check.trials import generation
from modelkiln.conversion.core import onnx_files, scratch
from modelkiln.conversion.core.errors import RunTimeout
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.operators import constant
from modelkiln.conversion.sources.onnx import reading
from tests import onnx_models
from tests.onnx_models import saved
from tests.support import assert_close, convert, noise

DENSE = "g (float[1, 256] x) => (float[1, 256] y) { a = MatMul(x, u) b = Tanh(a) y = MatMul(b, v) }"
U, V, X = noise(256, 256) / 16, noise(256, 256, seed=1) / 16, noise(3, 256)


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.fixture
def drafts(tmp_path, monkeypatch):
    (folder := tmp_path / "drafts").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_drafts_share_weights_that_are_on_disk_and_go_when_nothing_needs_them(tmp_path, drafts):
    model = onnx_files.load(onnx_files.save_draft(ir.load(saved(tmp_path, DENSE, u=U, v=V))))
    changed = model.clone()
    changed.graph.initializers["v"].const_value = ir.tensor(2 * V, name="v")

    same, other = onnx_files.save_draft(model), onnx_files.save_draft(changed)
    assert bytes_in(drafts) == pytest.approx(3 * U.nbytes, rel=0.02)
    del model, changed
    gc.collect()
    for path, factor in ((same, 1), (other, 2)):
        assert_close(onnxruntime.InferenceSession(path).run(None, {"x": X[:1]})[0], factor * np.tanh(X[:1] @ U) @ V)

    del other, path
    assert bytes_in(drafts) == pytest.approx(2 * U.nbytes, rel=0.02)
    del same
    assert list(drafts.iterdir()) == []


def test_a_weight_that_is_read_from_a_draft_leaves_no_mapping(tmp_path, drafts):
    model = onnx_files.load(onnx_files.save_draft(ir.load(saved(tmp_path, DENSE, u=U, v=V))))
    assert np.array_equal(constant(model.graph.initializers["v"]), V)
    assert str(drafts) not in Path("/proc/self/maps").read_text()


def test_a_large_model_has_its_weights_on_disk_three_times_at_most(tmp_path, monkeypatch):
    for module in (reading, scratch, validation):
        monkeypatch.setattr(module, "LARGE_WEIGHTS", 1)
    opening, sizes = OnnxRunner.__init__, []

    def measuring(*arguments, **settings):
        sizes.extend(bytes_in(folder) for folder in tmp_path.glob("workspace-*/scratch"))
        opening(*arguments, **settings)

    monkeypatch.setattr(OnnxRunner, "__init__", measuring)
    result = convert(saved(tmp_path, DENSE, u=U, v=V)).passed()

    assert_close(result.only_output(X), np.tanh(X @ U) @ V)
    assert result.report.optimisation.before.bytes == pytest.approx(2 * U.nbytes, rel=0.02)
    assert max(sizes) < 3.05 * 2 * U.nbytes
    assert bytes_in(result.output.parent / "scratch") == 0


def test_large_examples_get_smaller_batches_and_only_some_trials_are_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "_MAX_ELEMENTS", 1000)
    monkeypatch.setattr(validated_model, "_STORED_BYTES", 3 * 2 * 256 * 4)
    result = convert(saved(tmp_path, DENSE, u=U, v=V)).passed()
    assert result.report.validation.batch_sizes == [1, 2, 3]
    with np.load(result.output / TRIALS) as trials:
        assert [len(trials[key]) for key in trials.files if "/in/" in key] == [1, 2]

    mixing = "g (float[1, 256] x) => (float[1, 256] y) { m = ReduceMax<axes = [0]>(x) y = Add(x, m) }"
    convert(saved(tmp_path, mixing)).passed("batch_kept")


@pytest.mark.parametrize("shape", [(300_000,), (3, 100_000), (40, 50, 150)])
@pytest.mark.parametrize("place", [0, 123_457, -1])
def test_one_wrong_value_is_found_in_any_block_of_a_large_tensor(shape, place):
    expected, allowance = noise(*shape), Allowance(ValidationOptions())
    actual = expected * np.float32(1 + 1e-6)
    assert compare(expected, actual, allowance).acceptable
    actual.flat[place] += 0.002
    difference = compare(expected, actual, allowance)
    assert (difference.acceptable, difference.max_abs_error) == (False, pytest.approx(0.002, rel=0.01))
    assert f"{expected.flat[place]:.7g}" in difference.description
    assert wrong_places(expected, actual, allowance).sum() == 1


def test_values_near_the_end_of_float32_do_not_widen_the_tolerance():
    expected = np.array([3e38, 3.2e38], np.float32)
    assert not compare(expected, expected / 2, Allowance(ValidationOptions())).acceptable


def test_a_loop_that_never_ends_is_waited_for_once(tmp_path, monkeypatch):
    model, running, timeouts = onnx_models.parse(onnx_models.ENDLESS.replace("[N,", "[1,")), OnnxRunner.run, []

    def counting(*arguments):
        try:
            return running(*arguments)
        except RunTimeout as error:
            timeouts.append(error)
            raise

    monkeypatch.setattr(OnnxRunner, "run", counting)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    convert(tmp_path / "m.onnx", limits=StepLimits(trial_seconds=0.1)).failed("needs_options", "not finished")
    assert len(timeouts) == 1


def test_a_model_with_large_weights_is_tried_at_the_same_sizes_with_fewer_rows(tmp_path, monkeypatch, exported_as):
    graph = """g (float[N, T] x) => (float[N, ?] y) <int64[1] start = {0}, int64[1] end = {%d}, int64[1] axis = {1}>
        { y = Slice(x, start, end, axis) }"""
    exported_as(graph % 100)
    path = saved(tmp_path, graph % 1000)
    (usual,) = convert(path).passed().report.warnings
    monkeypatch.setattr(validation, "LARGE_WEIGHTS", 0)
    (costly,) = convert(path).passed().report.warnings
    assert "x [4, 200]" in usual
    assert "x [2, 200]" in costly
