"""The runs that show which inputs a model takes."""

from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.tensors import Tensors, digest_of
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel


class FirstRuns:
    """A model that runs only once on each feed that it takes. On a full-size picture, a run takes seconds."""

    def __init__(self, model: EagerModel) -> None:
        self._model = model
        self.results: dict[bytes, Tensors] = {}  # By the digest of the feed.

    def run(self, feed: Tensors) -> Tensors:
        if (key := digest_of(feed)) not in self.results:
            self.results[key] = self._model.run(feed)
        return self.results[key]

    def takes(self, feed: Tensors) -> bool:
        try:
            self.run(feed)
        except RunError:
            return False
        return True
