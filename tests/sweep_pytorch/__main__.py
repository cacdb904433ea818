"""Run the PyTorch sweep and count the outcomes: python -m tests.sweep_pytorch"""

import argparse
import fnmatch
import json
import logging
import sys
import warnings
from collections import Counter
from dataclasses import replace

import torch

from modelkiln.conversion.sources.pytorch.translations.builder import FOR_EXPORT, FOR_TORCHSCRIPT
from tests.sweep_pytorch.case import ROUTES
from tests.sweep_pytorch.cases import FAMILIES

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("patterns", nargs="*", default=["*"], help="families, or shell patterns for case names")
parser.add_argument("--route", choices=ROUTES, help="save the models in only this way")
parser.add_argument("--no-repairs", action="store_true", help="leave out our translations, to see what they repair")
parser.add_argument("--options", type=json.loads, default={}, help="for every case, as JSON")
parser.add_argument("--verbose", action="store_true", help="list the settings that are right too")
arguments = parser.parse_args()
logging.disable(logging.CRITICAL)
warnings.simplefilter("ignore")
torch._C._jit_set_onnx_log_output_stream("stderr")
if arguments.no_repairs:
    FOR_TORCHSCRIPT.clear()
    FOR_EXPORT.clear()

outcomes = {route: Counter() for route in ROUTES if arguments.route in (None, route)}
for family, cases in FAMILIES.items():
    for case in cases:
        if not any(pattern == family or fnmatch.fnmatch(case.name, pattern) for pattern in arguments.patterns):
            continue
        for route, counts in outcomes.items():
            if route not in case.routes:
                continue
            try:
                outcome, details = replace(case, options=arguments.options | case.options).judge(route)
            except Exception as error:
                outcome, details = "could not be built", repr(error)
            counts[outcome] += 1
            if details or arguments.verbose:
                print(f"{outcome}: {case.name} as {route}: {details[:300]}", flush=True)
for route, counts in outcomes.items():
    print(f"{counts.total()} as {route}:", ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
seen = {outcome for counts in outcomes.values() for outcome in counts}
sys.exit(not seen <= {"right", "right after a retry", "warned", "refused by name"})
