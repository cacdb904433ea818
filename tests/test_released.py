"""What a release offered is still there, unchanged. Each `released_*.json` was printed by that commit's own code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
RELEASED = [
    pytest.param(section, facts, id=f"{path.stem}-{section}")
    for path in sorted(TESTS.glob("released_*.json"))
    for section, facts in json.loads(path.read_text()).items()
]


@pytest.fixture(scope="module")
def interface():
    """Today's. It is read in another process, because importing the API reconfigures logging."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MODELKILN_")}
    command = [sys.executable, "-m", "tests.interface"]
    result = subprocess.run(command, cwd=TESTS.parent, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(("section", "released"), RELEASED)
def test_nothing_that_was_released_is_removed_renamed_or_changed(interface, section, released):
    today = interface[section]
    broken = [
        f"{name}: was {value!r}, is {repr(today[name]) if name in today else 'gone'}"
        for name, value in released.items()
        if name not in today or today[name] != value
    ]
    assert not broken, "\n".join(broken)


def test_every_part_of_the_interface_is_pinned(interface):
    assert {section for section, facts in (each.values for each in RELEASED) if facts} == interface.keys()
