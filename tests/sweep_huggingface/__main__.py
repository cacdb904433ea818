"""Run the sweep: `python -m tests.sweep_huggingface [PART_OF_A_NAME...]`."""

import contextlib
import logging
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import transformers

from tests.sweep_huggingface.architectures import TIMM, TRANSFORMERS
from tests.sweep_huggingface.judge import OUTCOMES, WRONG, judge


def main(*parts):
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for name in (name for name in (*TRANSFORMERS, *TIMM) if not parts or any(part in name for part in parts)):
        with tempfile.TemporaryDirectory() as scratch:
            started = time.monotonic()
            try:
                with contextlib.redirect_stdout(sys.stderr):  # An exporter that fails prints its whole graph.
                    outcome, said = judge(name, Path(scratch, "folder"))
            except Exception as error:
                outcome, said = "broken", repr(error)
        counts[outcome] += 1
        print(f"{outcome:16} {time.monotonic() - started:5.1f} s  {name}  {said:.700}", flush=True)
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES))
    return bool(counts[WRONG] or counts["broken"])


sys.exit(main(*sys.argv[1:]))
