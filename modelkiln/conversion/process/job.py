"""The child's side of the protocol in `modelkiln.contract.steps`."""

import logging
import os
import select
import sys

from modelkiln.contract.steps import Launch, Outcome, StageStarted, StepRequest, Workspace
from modelkiln.conversion import pipeline
from modelkiln.conversion.process import sandbox, warming

_IDLE_SECONDS = 0.05
# The original runs beside the export, and needs the interpreter back after each of its many short operations.
_SWITCH_SECONDS = 0.0005


def main(channel: int, log: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("modelkiln").setLevel(logging.INFO)
    # Unbuffered, so that a request which has come is still there for `select` to see.
    with os.fdopen(channel, "r+b", buffering=0) as parent:
        launch = Launch.model_validate_json(parent.readline())
        workspace = Workspace(launch.root)
        os.chdir(workspace.scratch)
        os.environ.update(dict.fromkeys(("HOME", "TMPDIR", "KERAS_HOME"), str(workspace.scratch)))
        os.environ["CUDA_VISIBLE_DEVICES"] = launch.gpu.uuid if launch.gpu else "-1"
        sys.setswitchinterval(_SWITCH_SECONDS)
        sandbox.confine(launch)
        if not select.select([parent], [], [], _IDLE_SECONDS)[0]:
            warming.start_runtimes()
        with os.fdopen(channel, "rb", closefd=False) as requests, os.fdopen(channel, "wb", closefd=False) as events:

            def send(event: StageStarted | Outcome) -> None:
                sys.stdout.flush()
                events.write(event.model_dump_json().encode() + b"\n")
                events.flush()

            send(pipeline.run(StepRequest.model_validate_json(requests.readline()), workspace, send))
