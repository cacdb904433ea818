"""Choose the sizes at which exports go wrong: the least, and those at, below and above a graph's constants."""

from itertools import chain, zip_longest

from modelkiln.conversion.check.trials.graph_constants import GraphConstants

_LONGEST_RUN = 8
_LARGEST_WINDOW = 128  # A larger constant in a slice or a reshape is the width of a layer.


def edge_sizes(constants: GraphConstants, least: int) -> list[int]:
    """Sizes for an axis on which the original takes `least` or more. Those that matter most come first."""
    windows = [size for size in constants.windows if size <= _LARGEST_WINDOW]
    stride = max((size for size in windows if size <= _LONGEST_RUN), default=2)
    groups = (
        # Each remainder of a stride may be padded differently.
        range(least, least + stride + 1),
        [size + step for size in constants.size_limits for step in (0, 1, -1)],
        constants.resized_from,
        [size + step for size in windows for step in (0, 1, -1)],
        [2 * size + step for size in (*constants.size_limits, *windows) for step in (0, 1)],
    )
    return [size for size in dict.fromkeys(chain.from_iterable(zip_longest(*groups))) if size and size >= least]
