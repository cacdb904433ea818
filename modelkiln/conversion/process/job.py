"""The child's side of the protocol in `modelkiln.contract.steps`."""

import faulthandler
import gc
import logging
import os
import sys
import time

from modelkiln.contract.errors import shortened
from modelkiln.contract.steps import Launch, Outcome, StageStarted, StepRequest, Workspace
from modelkiln.conversion import pipeline
from modelkiln.conversion.hosting.process import HostLauncher
from modelkiln.conversion.process import sandbox, warm_up

_IDLE_SECONDS = 0.1  # In a burst, the next job comes before a rehearsal could help.
# The original runs beside the export, and needs the interpreter back after each of its many short operations.
_SWITCH_SECONDS = 0.0005
# Graphs are millions of small objects that all live on, and at the default rate collections take a tenth of the time.
_COLLECTION_THRESHOLDS = (50_000, 20, 100)
_LONGEST_RECORD = 2**15
_NICENESS = 10  # Requests and heartbeats come first, on a machine that does both.


class _ShortFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return shortened(super().format(record), _LONGEST_RECORD)


def main(channel: int, log: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    faulthandler.enable()  # If a library aborts, the log says which.
    logging.basicConfig(level=logging.WARNING, force=True)
    logging.root.handlers[0].setFormatter(_ShortFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("modelkiln").setLevel(logging.INFO)
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.set_threshold(*_COLLECTION_THRESHOLDS)
    os.nice(_NICENESS)
    with os.fdopen(channel, "rb") as requests, os.fdopen(channel, "wb", closefd=False) as events:

        def send(event: StageStarted | Outcome) -> None:
            sys.stdout.flush()
            events.write(event.model_dump_json().encode() + b"\n")
            events.flush()

        launch = Launch.model_validate_json(requests.readline())
        workspace = Workspace(launch.root)
        os.chdir(workspace.scratch)
        os.environ.update(dict.fromkeys(("HOME", "TMPDIR", "KERAS_HOME"), str(workspace.scratch)))
        os.environ["CUDA_VISIBLE_DEVICES"] = launch.gpu.uuid if launch.gpu else "-1"
        hosts = HostLauncher(launch) if launch.may_run_code else None
        sandbox.confine(launch)
        if launch.rehearse:
            time.sleep(_IDLE_SECONDS)
            send(warm_up.rehearse(workspace.scratch))
        send(pipeline.run(StepRequest.model_validate_json(requests.readline()), workspace, send, hosts))
