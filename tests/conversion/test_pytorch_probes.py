"""One quick probe for each kind of fault that the PyTorch probes have shown."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.probes.probe import RIGHT, outcome_of, probes
from tests.sweep_pytorch.case import registry_built_once

PROBES = {each.name.partition(".")[2]: each for number in range(1, 7) for each in probes(f"round{number}_pytorch")}
QUICK = """
    script_casts_its_ids script_indexes_by_a_mask script_around_a_training_trace script_has_a_hook
    script_replaces_a_listed_result trace_takes_nested_tuples trace_pools_sorted_sequences script_rounds_negative_sizes
    frozen_trace_bakes_its_batch trace_holds_a_derived_weight script_takes_medians_of_ties export_holds_for_long_inputs
    export_measures_in_doubles export_writes_to_its_input
"""


@pytest.mark.parametrize("name", QUICK.split())
def test_the_probe_has_its_outcome(tmp_path, name):
    (folder := tmp_path / "probe").mkdir()
    with registry_built_once():
        outcome, said = outcome_of(PROBES[name], folder)
    assert outcome == PROBES[name].expected, said
    assert outcome == RIGHT or PROBES[name].mention in said


def test_the_first_export_of_a_process_has_the_exporters_later_opsets():
    command = [sys.executable, "-m", "tests.probes", "round1_pytorch", "script_inverts_a_mask"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert "1 right" in result.stdout, result.stdout + result.stderr
