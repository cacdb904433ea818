"""Compare a conversion with what its author would get from TensorFlow."""

import os
from dataclasses import dataclass, field

import numpy as np

from tests.conversion.graphs import initialise, new_graph, save_checkpoint, save_frozen, v1
from tests.support import assert_close, convert


class Models:
    """The functions that build a test's graphs. All run if MODELKILN_TESTS_ALL_GRAPHS is set, else one of each kind."""

    def __init__(self):
        self.chosen = []

    def quick(self, build):
        self.chosen.append(build)
        return build

    def further(self, build):
        return self.quick(build) if os.environ.get("MODELKILN_TESTS_ALL_GRAPHS") else build


@dataclass
class Meaning:
    """What a graph's author feeds and fetches."""

    feed: dict
    fetch: list
    settings: dict = field(default_factory=dict)  # Also fed, but no inputs of the result.
    warns: str | None = None  # The option that the one warning names.
    frozen_at: list | None = None  # The ends at which the graph is frozen, if it is not saved as a checkpoint.
    training: tuple = ()  # What is run before saving, and its feed.
    stand_in: object = None  # A tensor that computes what the first of `fetch` means, made only after saving.


def assert_means(folder, build, modern=False):
    with new_graph(modern) as session:
        meaning = build()
        initialise(session)
        for _ in range(3 if meaning.training else 0):
            session.run(*meaning.training)
        if meaning.frozen_at:
            upload = save_frozen(session, folder, *meaning.frozen_at)
        else:
            upload = save_checkpoint(session, folder, v1.train.Saver(allow_empty=True))
        fetch = [meaning.stand_in()] if meaning.stand_in else meaning.fetch
        expected = session.run(fetch, meaning.feed | meaning.settings)

    result = convert(upload)

    assert result.error is None, result.error
    assert result.report.validation.verdict == "passed"
    assert set(result.names("inputs")) == {tensor.name for tensor in meaning.feed}, result.said
    outputs = result.run(
        **{key.name: np.asarray(value, key.dtype.as_numpy_dtype) for key, value in meaning.feed.items()}
    )
    assert {tensor.name for tensor in meaning.fetch} <= outputs.keys(), result.said
    assert len(outputs) <= len(meaning.fetch) + 3, result.said
    for tensor, value in zip(meaning.fetch, expected, strict=True):
        assert_close(outputs[tensor.name], value, 1e-4)
    assert_warns(result, meaning.warns)


def assert_warns(result, option):
    """The result has one assumption, which names `option`; or none, if that is None."""
    assumptions = result.report.assumptions()
    assert [f"`{option}`" in each for each in assumptions] == [True] * bool(option), assumptions
