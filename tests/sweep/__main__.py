"""Run the whole sweep and count the outcomes: python -m tests.sweep"""

import argparse
import fnmatch
import json
import logging
import sys
from collections import Counter
from dataclasses import replace

from modelkiln.conversion.sources.tensorflow.exporter import repairs
from tests.sweep import cases, tflite_cases
from tests.sweep.tflite_case import NOT_IN_TFLITE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("patterns", nargs="*", default=["*"], help="families, or shell patterns for case names")
parser.add_argument("--tflite", action="store_true", help="sweep TFLite files, in place of graphs and Keras layers")
parser.add_argument("--no-handlers", action="store_true", help="leave out our handlers, to see what they repair")
parser.add_argument("--options", type=json.loads, default={}, help="for every case, as JSON")
arguments = parser.parse_args()
logging.disable(logging.CRITICAL)
if arguments.no_handlers:
    repairs.HANDLERS.clear()

outcomes = Counter()
for family, members in (tflite_cases if arguments.tflite else cases).FAMILIES.items():
    for case in members:
        if any(pattern == family or fnmatch.fnmatch(case.name, pattern) for pattern in arguments.patterns):
            try:
                outcome, details = replace(case, options=arguments.options | case.options).judge()
            except Exception as error:
                outcome, details = "could not be built", repr(error)
            outcomes[outcome] += 1
            if details:
                print(f"{outcome}: {case.name}: {details[:300]}", flush=True)
if left_out := outcomes.pop(NOT_IN_TFLITE, 0):
    print(f"Left out {left_out} settings for which TFLite has no built-in operators.")
print(f"{outcomes.total()} settings:", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
sys.exit(not outcomes.keys() <= {"right", "right after a retry", "warned", "refused"})
