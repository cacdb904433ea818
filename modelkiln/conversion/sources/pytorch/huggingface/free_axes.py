"""Find, by running a model, which of its inputs' sizes are free, and which inputs share each."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from modelkiln.contract.report import Dimension, TensorSpec
from modelkiln.conversion.core.original import PreparedFeed
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import BATCH, Tensors, tiled
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel
from modelkiln.conversion.sources.pytorch.huggingface.modality import Modality

_EXAMPLE_ROWS = (2, 3)  # An exporter takes a size of 1 for broadcasting.


@dataclass(frozen=True)
class Inputs:
    """All that is known of a model's inputs."""

    signature: Signature  # Without outputs.
    examples: list[Tensors]  # Two, which differ in every free size.
    trials: list[PreparedFeed]


@dataclass(frozen=True)
class _Sizes:
    """One modality's feeds that the model takes, and the symbol that each of its free axes ends up with."""

    feeds: list[Tensors]
    symbols: dict[str, str]


def first_feed(modalities: Sequence[Modality]) -> Tensors:
    """A feed that any model takes which is sound and whose inputs are understood."""
    return _joined([modality.usual() for modality in modalities], [1] * len(modalities))


def find_inputs(model: EagerModel, modalities: Sequence[Modality]) -> Inputs:
    sizes: list[_Sizes] = []
    for at, modality in enumerate(modalities):
        others = [*(each.feeds[0] for each in sizes), *(each.usual() for each in modalities[at:])]
        sizes.append(_free_sizes(model, modality, others, at))
    small, count = [each.feeds[0] for each in sizes], len(modalities)
    is_batched = model.takes(_joined(small, [2] * count))
    are_apart = (
        is_batched
        and count > 1
        and all(model.takes(_joined(small, [*range(2, 2 + count)][::step])) for step in (1, -1))
    )

    def rows(first: int) -> list[int]:
        return [first + 2 * at * are_apart if is_batched else 1 for at in range(count)]

    examples = [
        _joined([each.feeds[at] for each in sizes], rows(first))
        for at, first in zip((0, -1), _EXAMPLE_ROWS, strict=True)
    ]
    specs, usual_sizes = [], dict[str, int]()
    for at, (modality, own) in enumerate(zip(modalities, sizes, strict=True)):
        batch: Dimension = (f"{modality.name}_{BATCH}" if are_apart and at else BATCH) if is_batched else 1
        for name, array in modality.usual().items():
            axes = list(zip(modality.axes[name], array.shape[1:], strict=True))
            specs.append(
                TensorSpec(
                    name=name,
                    dtype=array.dtype.name,
                    shape=[batch, *(own.symbols.get(axis or "", size) for axis, size in axes)],
                )
            )
        usual_sizes |= {own.symbols[axis]: size for axis, size in modality.usual_sizes.items() if axis in own.symbols}
    return Inputs(Signature(specs, [], usual_sizes=usual_sizes), examples, _trials(modalities, sizes, are_apart))


def _free_sizes(model: EagerModel, modality: Modality, others: list[Tensors], at: int) -> _Sizes:
    def is_taken(feed: Tensors) -> bool:
        return model.takes(_joined([*others[:at], feed, *others[at + 1 :]], [1] * len(others)))

    if not any(symbol for axes in modality.axes.values() for symbol in axes):
        return _Sizes([others[at]], {})
    taken = list(islice(filter(is_taken, modality.at_other_sizes()), 2))
    feeds = taken if len(taken) > 1 else [*taken, others[at]]
    seen = {
        symbol: tuple(feed[name].shape[axis] for feed in (others[at], *taken))
        for name, axes in modality.axes.items()
        for axis, symbol in enumerate(axes, 1)
        if symbol
    }
    free = {symbol: own for symbol, own in seen.items() if len(set(own)) > 1}
    is_square = "height" in free and free["height"] == free.get("width")
    return _Sizes(feeds, {symbol: "size" if is_square else symbol for symbol in free})


def _trials(modalities: Sequence[Modality], sizes: list[_Sizes], are_apart: bool) -> list[PreparedFeed]:
    """Each modality's trials, side by side. Those of a modality with fewer go round again, but for its costly first."""
    lists = [
        [
            *modality.trials(bool(own.symbols)),
            *(PreparedFeed("inputs of another size", feed) for feed in own.feeds if "height" in own.symbols),
        ]
        for modality, own in zip(modalities, sizes, strict=True)
    ]
    trials = []
    for number in range(max(map(len, lists))):
        parts = [own[number if number < len(own) else 1 + number % (len(own) - 1)] for own in lists]
        rows = [len(next(iter(part.feed.values()))) for part in parts]
        feed = _joined([part.feed for part in parts], rows if are_apart else rows[:1] * len(rows))
        trials.append(PreparedFeed(" with ".join(part.description for part in parts), feed))
    return trials


def _joined(feeds: Sequence[Tensors], rows: Sequence[int]) -> Tensors:
    return {
        name: tiled(array, [count]) for feed, count in zip(feeds, rows, strict=True) for name, array in feed.items()
    }
