"""Give an accepted feed other sizes, keeping its values valid."""

from collections.abc import Mapping, Sequence

import numpy as np

from modelkiln.conversion.check.trials import values
from modelkiln.conversion.check.trials.input_usage import Usage
from modelkiln.conversion.core.tensors import Tensors, tiled


def resized(feed: Tensors, sizes: Mapping[str, Sequence[int]], usages: Mapping[str, Usage]) -> Tensors:
    """A feed at these sizes. Its lengths and offsets follow the inputs that they measure."""
    new = {name: tiled(array, sizes[name]) for name, array in feed.items()}
    old_steps, steps = (values.time_steps([array.shape for array in each.values()]) for each in (feed, new))
    for name, array in new.items():
        if other := usages[name].offsets_into:
            new[name] = values.offsets(np.random.default_rng(0), array.shape, new[other].size).astype(array.dtype)
        elif kind := usages[name].lengths:
            new[name] = values.lengths(np.random.default_rng(0), array.shape, kind, sizes).astype(array.dtype)
        elif usages[name].is_length and array.shape[1:] in ((), (1,)) and old_steps != steps:
            new[name] = np.where(array == old_steps, steps or 1, np.minimum(array, steps or 1)).astype(array.dtype)
    return new
