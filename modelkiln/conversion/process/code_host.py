"""The entry of the process that runs a job's uploaded code. Its arguments are the descriptors of two pipes."""

import faulthandler
import logging
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from modelkiln.conversion.process import sandbox


def main(requests: int, replies: int) -> None:
    sandbox.confine_further(folder := Path.cwd())
    from modelkiln.conversion.hosting.server import serve  # Importing NumPy starts a thread, which Landlock would miss.

    faulthandler.enable()
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("modelkiln").setLevel(logging.INFO)
    del sys.argv[1:]  # Uploaded code may parse them.
    serve(Connection(requests, writable=False), Connection(replies, readable=False), folder)


main(*map(int, sys.argv[1:]))
