"""The calls that follow a trial's first one, for a model with state."""

from collections.abc import Iterator, Sequence

import numpy as np

from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.tensors import Tensors

SHORT_SEQUENCE = 6  # The calls of a stream's ordinary trial.
MOST_SAMPLE_CALLS = 512
_REPEATS = 2
_NEW_TOKENS = (1, 1, 3, 1)  # Several at once must see the cache, and each other in order.


def continued(feed: Tensors, shapes: InputShapes) -> list[Tensors]:
    """A short sequence that begins with this feed. It is the feed alone for a model without state."""
    if shapes.history_mask:
        return [feed, *after_a_prompt(feed, shapes, _NEW_TOKENS)]
    return [feed] * (1 + _REPEATS * bool(shapes.state))


def after_a_prompt(prompt: Tensors, shapes: InputShapes, counts: Sequence[int]) -> Iterator[Tensors]:
    """A decoder's later calls, with these numbers of tokens. They are drawn from the prompt, and are never padding."""
    name, random = shapes.history_mask, np.random.default_rng(0)
    assert name
    mask = prompt[name]
    for count in counts:
        places = random.integers(prompt[name].shape[-1], size=count)
        feed = {key: array.take(places, -1) for key, array in prompt.items()}
        mask = np.concatenate([mask, np.ones_like(feed[name])], -1)
        yield feed | {name: mask}
