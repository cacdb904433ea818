"""A tiny frozen TensorFlow graph with random weights, for the web page and `modelkiln doctor`.

It has what users' graphs have: a batch fixed at 1, a keep probability to feed, and no word on which node is the output.
"""

from pathlib import Path

EXAMPLE = Path(__file__).with_name("digits.pb")
