"""The uploaded files that a graph's content comes from."""

from collections.abc import Mapping
from dataclasses import dataclass

from modelkiln.conversion.recognise.found import FoundModel
from modelkiln.conversion.sources.tensorflow.graph.reading.variables import Weights


@dataclass(frozen=True)
class GraphFiles:
    """A graph's checkpoint and its vocabulary files."""

    weights: Weights
    assets: Mapping[str, str]  # File names, by the tensor that holds each path.
    found: FoundModel
