"""Convert the probes and count their outcomes: `python -m tests.probes [MODULE_PREFIX [NAME...]]`."""

import logging
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from tests.probes.probe import OUTCOMES, RIGHT, outcome_of, probes


def main(prefix="round", *names):
    logging.disable(logging.CRITICAL)
    counts, unexpected = defaultdict(Counter), 0
    for probe in (each for each in probes(prefix) if not names or any(name in each.name for name in names)):
        with tempfile.TemporaryDirectory() as folder:
            (own := Path(folder, "probe")).mkdir()
            outcome, said = outcome_of(probe, own)
        counts[probe.round][outcome] += 1
        is_expected = outcome == probe.expected and (outcome == RIGHT or probe.mention in said)
        unexpected += not is_expected
        print(f"{'ok  ' if is_expected else 'FAIL'} {outcome:14} {probe.name}  {said:.700}".rstrip(), flush=True)
    for name, own_counts in counts.items():
        print(f"{name}: {', '.join(f'{own_counts[outcome]} {outcome}' for outcome in OUTCOMES)}")
    return bool(unexpected)


sys.exit(main(*sys.argv[1:]))
