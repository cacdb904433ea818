"""The launcher. Its standard input is a socket to its parent; see `modelkiln.contract.steps`."""

import socket
import sys

from modelkiln.conversion.process.launcher import serve

serve(socket.socket(fileno=0), with_tensorflow="--tensorflow" in sys.argv, with_huggingface="--huggingface" in sys.argv)
