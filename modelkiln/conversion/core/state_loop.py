"""Run a graph with explicit state as its user will: each call's state outputs are the next call's inputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.runner import Runner
from modelkiln.conversion.core.tensors import Tensors

RunGraph = Callable[[Tensors, Sequence[str]], Tensors]


class StateLoop:
    """A runner that feeds a graph's state back. State that is in a feed takes the place of what was carried."""

    def __init__(self, run: RunGraph, shapes: InputShapes) -> None:
        self._run, self._shapes = run, shapes
        self.carried: Tensors | None = None

    def reset(self) -> None:
        self.carried = None

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        state = self._shapes.state
        results = self._run(self.graph_feed(feed), list(dict.fromkeys([*names, *(piece.output for piece in state)])))
        self.carried = {piece.input: results[piece.output] for piece in state}
        return {name: results[name] for name in names}

    def graph_feed(self, feed: Tensors) -> Tensors:
        """All that the graph gets in the next call."""
        return (self.carried or self._shapes.first_state(feed)) | feed

    def graph_feeds(self, feeds: Iterable[Tensors]) -> Iterator[Tensors]:
        """The same for each call of a sequence, for tools that run a graph one call at a time."""
        self.reset()
        for feed in feeds:
            whole = self.graph_feed(feed)
            if self._shapes.state:
                self.run(feed, [])
            yield whole


def replay(runner: Runner, feeds: Iterable[Tensors], names: Sequence[str]) -> Iterator[Tensors]:
    """The results of a sequence of calls from a runner's first state."""
    runner.reset()
    return (runner.run(feed, names) for feed in feeds)
