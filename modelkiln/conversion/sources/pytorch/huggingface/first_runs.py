"""The runs that show which inputs a model takes."""

from dataclasses import dataclass, field

from modelkiln.conversion.core.tensors import Tensors, digest_of
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel


@dataclass(frozen=True)
class FirstRuns(EagerModel):
    """A model that runs only once on each feed that it takes. On a full-size picture, a run takes seconds."""

    results: dict[bytes, Tensors] = field(default_factory=dict)  # By the digest of the feed.

    def run(self, feed: Tensors) -> Tensors:
        if (key := digest_of(feed)) not in self.results:
            self.results[key] = super().run(feed)
        return self.results[key]
