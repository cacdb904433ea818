"""A seeded, quick part of the fuzzing. It has a process of its own, for its limits on time and memory."""

import subprocess
import sys
from pathlib import Path


def test_mutated_inputs_give_only_answers_and_coded_errors():
    command = [sys.executable, "-m", "tests.fuzz", "2000"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stdout[:8]) == (0, "0 faults"), result.stdout + result.stderr
