"""The quick part of the PyTorch sweep: the settings that need our main repairs."""

import fnmatch

import pytest

from modelkiln.conversion.sources.pytorch.translations.builder import FOR_TORCHSCRIPT
from tests.sweep_pytorch.cases import CASES

# A conversion through torch.export takes several times as long, and most translations serve both exporters.
QUICK = {
    "torchscript": """
        atan2-of-negated logsigmoid* softplus-threshold log1p-near-zero floordiv-of-large floordiv-of-reals
        remainder-of-reals shift-right any-of-signed cumsum-of-flags cdist-manhattan hash-of-ids conv1d-same-k3-d2
        avgpool-divisor adaptive-avg-3 resize-nearest-by-1.7 resize-nearest-from-free-size roll-9 narrow-from-the-end
        index-by-two index_add-repeated index_put-accumulate write-through-[vtc]* write-before-* write-to-a-copy
        write-through-the-input alias-decode-boxes alias-read-between-writes alias-write-by-indices stored-*
        attention-infinite-bias multihead-padded bag-m*-padding bag-last-offset lstmcell training-instance_norm
        training-rrelu training-gru script-BlankingInALoop script-Residual script-Counting scripted-upsample
    """,
    "pt2": """
        clamp div-floor-of-large resize-nearest-to-size size-ceil-division attention-flags
        training-alpha_dropout-decomposed
    """,
}
PATTERNS = [(route, pattern) for route, patterns in QUICK.items() for pattern in patterns.split()]


@pytest.mark.parametrize(
    ("route", "name"), [(route, name) for route, pattern in PATTERNS for name in fnmatch.filter(CASES, pattern)]
)
def test_the_setting_is_right(route, name):
    assert CASES[name].judge(route) == ("right", "")


def test_every_pattern_names_a_setting():
    assert all(fnmatch.filter(CASES, pattern) for _, pattern in PATTERNS)


def test_the_sweep_notices_when_a_repair_is_missing(monkeypatch):
    monkeypatch.delitem(FOR_TORCHSCRIPT, "floor_divide")
    assert CASES["floordiv-of-int32"].judge("torchscript")[0] == "wrong and caught"
