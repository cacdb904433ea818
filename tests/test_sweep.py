"""The quick part of the sweep: every setting that needs one of our repairs, and a sample of the rest."""

import fnmatch
from dataclasses import replace

import pytest

from modelkiln.conversion.sources.tensorflow.exporter.repairs import HANDLERS
from tests.sweep.cases import CASES

REPAIRED = """
    conv2d-free-SAME-k*-d[23] conv2d-two-biases conv2d-plus-* conv2d-after-pad
    deconv-*-k[12]-s[34]-* deconv-*-k1-* deconv-valid-*
    *pool-free-SAME-k[12]-s[23] maxpool-over-channels pad-to-multiple extract-patches resize-bicubic-* resize-area
    erfc gelu expm1* log1p* fake-quant-* floordiv-* floormod-* truncatemod-* multiply_no_nan atan2
    maximum-of-large-ints-opset11 where-* einsum-...* reduce-euclidean_norm one-hot* scatter-nd-* searchsorted
    bucketize soft-nms branch-of-constants-* branch-to-an-empty-* printing-* nested-map-* scan-* fold-* joined-array-*
"""
QUICK = sorted({*list(CASES)[::8], *(name for pattern in REPAIRED.split() for name in fnmatch.filter(CASES, pattern))})


@pytest.mark.parametrize("name", QUICK)
def test_the_setting_is_right_or_refused_by_name(name):
    case = CASES[name]
    outcome, details = case.judge()
    assert outcome == ("refused" if case.refused else "right after a retry" if case.needs_retry else "right"), details


def test_every_pattern_names_a_setting():
    assert all(fnmatch.filter(CASES, pattern) for pattern in REPAIRED.split())


@pytest.mark.parametrize("name", ["keras2-masked-lstm", "map-v2", "conv2d-after-pad"])
def test_a_model_converts_without_optimisation_too(name):
    assert replace(CASES[name], options={"optimize": False}).judge() == ("right", "")


def test_the_sweep_notices_when_a_repair_is_missing(monkeypatch):
    monkeypatch.delitem(HANDLERS, "FloorMod")
    assert CASES["floormod-int32-by-constant"].judge()[0] == "caught"
