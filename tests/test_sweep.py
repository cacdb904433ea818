"""The quick part of the sweep: every setting that needs one of our repairs, and a sample of the rest."""

import fnmatch
from dataclasses import replace

import pytest

from modelkiln.conversion.sources.tensorflow.exporter.repairs import HANDLERS
from tests.sweep.cases import CASES, FAMILIES
from tests.sweep.tflite_cases import CASES as TFLITE_CASES

REPAIRED = """
    conv2d-free-SAME-k*-d[23] conv2d-two-biases conv2d-plus-* conv2d-after-pad
    deconv-*-k[12]-s[34]-* deconv-*-k1-* deconv-valid-*
    *pool-free-SAME-k[12]-s[23] maxpool-over-channels pad-to-multiple extract-patches resize-bicubic-* resize-area
    erfc gelu expm1* log1p* fake-quant-* floordiv-* floormod-* truncatemod-* multiply_no_nan atan2
    maximum-of-large-ints-opset11 where-* einsum-...* reduce-euclidean_norm one-hot* scatter-nd-* searchsorted
    bucketize soft-nms branch-of-constants-* branch-to-an-empty-* printing-* nested-map-* scan-* fold-* joined-array-*
    wide-conv2d-k[24]-* wide-dilated wide-maxpool-* nearest-*-by-ratio nearest-old-by-41 nearest-*-to-46
    resize-bilinear-to-one-pixel-more resize-bilinear-of-integers sigmoid-into-log-of-* sigmoid-into-share
    atan2-of-infinities greater_equal-of-nan-opset11 large-int64-order large-int64-clip large-int64-top-k
    large-int64-mean large-int64-product large-int64-exponent repeats-in-unsorted-max gaps-in-segment-mean
    segment-that-is-dropped empty-mean empty-reshape erfc-into-divisor combined-nms-threshold
    combined-nms-by-class-negative-scores reduce-sum-int
"""
REPAIRED_IN_TFLITE = """
    fused-conv-RELU_N1_TO_1 *-dense-that-flattens float-softmax-with-beta float-embedding-lookup float-reciprocal
    float-mask-of-infinity float-normalising-zeros float-empty-max float-branch-of-constants-v2
    float-nearest-centres-by-ratio float-wide-conv2d-k4-s7 float-sigmoid-into-log dynamic-labelled-uint8 dynamic-dense
    dynamic-conv dynamic-deconv dynamic-batched-weights dynamic-embedding dynamic-*depthwise float16-conv int8-conv
    uint8-nearest-old-by-ratio uint8-ends-dense int16-dense float-fake-quant-4-bits
    float-atan2 float-nms-at-the-threshold float-nms-with-scores-of-nothing
    *-fast-with-few-left *-regular-at-the-threshold
"""
# Right on the sweep's values, but an edge trial may differ on tied scores.
MAY_WARN = "*nms*"


def matching(cases, patterns):
    return {name for pattern in patterns.split() for name in fnmatch.filter(cases, pattern)}


def expected_of(case):
    if matching([case.name], MAY_WARN) and not case.refused:
        return {"right", "warned"}
    return {"refused" if case.refused else "right after a retry" if case.needs_retry else "right"}


# The other families have test files of their own, which pick from them.
SAMPLED = "windows arithmetic indexing detection edge_values control_flow keras_layers"
SAMPLE = [case.name for family in SAMPLED.split() for case in FAMILIES[family]][::40]
QUICK = sorted({*SAMPLE, *matching(CASES, REPAIRED)})


@pytest.mark.parametrize("name", QUICK)
def test_the_setting_is_right_or_refused_by_name(name):
    case = CASES[name]
    outcome, details = case.judge()
    assert outcome in expected_of(case), details


@pytest.mark.parametrize("name", sorted(matching(TFLITE_CASES, REPAIRED_IN_TFLITE)))
def test_the_tflite_setting_is_right_or_refused_by_name(name):
    case = TFLITE_CASES[name]
    outcome, details = case.judge()
    assert outcome in expected_of(case), details


def test_every_pattern_names_a_setting():
    assert all(fnmatch.filter(TFLITE_CASES, pattern) for pattern in REPAIRED_IN_TFLITE.split())
    assert all(fnmatch.filter(CASES, pattern) for pattern in REPAIRED.split())


@pytest.mark.parametrize("name", ["keras2-masked-lstm", "map-v2", "conv2d-after-pad"])
def test_a_model_converts_without_optimisation_too(name):
    assert replace(CASES[name], options={"optimize": False}).judge() == ("right", "")


def test_the_sweep_notices_when_a_repair_is_missing(monkeypatch):
    monkeypatch.delitem(HANDLERS, "FloorMod")
    assert CASES["floormod-int32-by-constant"].judge()[0] == "caught"
