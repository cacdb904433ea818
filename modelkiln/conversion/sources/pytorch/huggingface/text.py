"""Make a text model's inputs, with its tokenizer if the folder has one."""

from collections.abc import Collection, Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.conversion.core.original import PreparedFeed
from modelkiln.conversion.core.tensors import Tensors

_TEXT = (
    "The kiln reached 1,240 °C at dawn, and Mira opened it on Tuesday. Weren't the glazes wonderful? Two bowls had "
    "cracked; the rest went to Lisbon and São Paulo. Der Ofen kühlt langsam ab. 窑很热。 I hated waiting!"
)
_WORDS = _TEXT.split()
# Settings past which attention or its positions work in another way.
_WINDOWS = (
    *("sliding_window", "local_attention", "attention_window", "attention_chunk_size", "window_size", "local_radius"),
    *("relative_attention_max_distance", "position_buckets", "local_attn_chunk_length", "lsh_attn_chunk_length"),
)
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len")
_USUAL = 128
_LONG = 131  # Past the 128 at which relative positions are usually cut off, without a setting for it.
_LONGEST = 4200
_CHOICES = 2
_OFFSET_POSITIONS = 2  # RoBERTa and its kin keep the first positions for padding.
_LATER_TOKENS = 6  # A decoder's trials go on after the prompt.


class Text:
    """The ids, mask and segment ids that a tokenizer gives and a model takes."""

    name = "text"

    def __init__(
        self,
        config: Any,
        arguments: Collection[str],
        tokenizer: Any,
        *,
        has_choices: bool = False,
        longest: int | None = None,
        generates: bool = False,
    ) -> None:
        self._config, self._tokenizer, self._has_choices = config.get_text_config(), tokenizer, has_choices
        self._random = np.random.default_rng(0)
        has_segments = (self._setting("type_vocab_size") or 0) > 1
        given = (
            self._encoded(["a"], None)
            if tokenizer
            else ("input_ids", "attention_mask", *["token_type_ids"] * has_segments)
        )
        self._names = [
            name for name in ("input_ids", "attention_mask", "token_type_ids") if name in given and name in arguments
        ]
        self.axes = dict.fromkeys(self._names, ("choices", "sequence") if has_choices else ("sequence",))
        self._positions = next(filter(None, map(self._setting, _POSITIONS)), None)
        self._reserved = _OFFSET_POSITIONS + _LATER_TOKENS * generates
        self._limit = min(filter(None, (self._positions and max(self._positions - self._reserved, 1), _LONGEST)))
        self._long = min(max(_LONG, longest or 0), 2 * _LONG)
        self.usual_sizes = {"sequence": min(_USUAL, self._limit)}
        self._window = max(filter(None, map(self._setting, _WINDOWS)), default=0)

    def _setting(self, name: str) -> int | None:
        value = getattr(self._config, name, None)
        value = (
            max(value, default=0)
            if isinstance(value, list | tuple) and all(type(each) is int for each in value)
            else value
        )
        return value if type(value) is int and value > 0 else None

    def usual(self) -> Tensors:
        return self._feed([11, 7])

    def at_other_sizes(self) -> Iterator[Tensors]:
        yield self._feed([13, 6], choices=_CHOICES + 1)
        yield self._feed([18, 9], choices=_CHOICES + 2)

    def trials(self, is_free: bool) -> list[PreparedFeed]:
        longest = max(self._long, self._window + 3 if 2 * self._window > _LONGEST else 2 * self._window + 3)
        kind = "text" if self._tokenizer else "ids"
        return [
            PreparedFeed(f"one row of {kind}", self._feed([9])),
            PreparedFeed(f"{kind} padded on the right", self._feed([14, 5, 9, 3], choices=_CHOICES + 1)),
            PreparedFeed(f"{kind} padded on the left", self._feed([6, 21, 12], side="left")),
            PreparedFeed(f"pairs of {kind} with segment ids", self._feed([24, 17], in_pairs=True)),
            PreparedFeed("the shortest text", self._feed([1])),
            PreparedFeed("ids from the whole vocabulary", self._feed([8, 7, 6, 5, 8, 8, 4, 3], is_drawn=True)),
            PreparedFeed(f"long {kind}", self._feed([longest, *[longest // 3] * (0 < self._window < _LONG)])),
        ]

    def doubts(self) -> list[Edit]:
        edits, rows = [], self._setting("vocab_size")
        if self._limit <= self._window < (self._positions or self._window + 1) - self._reserved:
            summary = (
                f"The attention window has {self._window} tokens, and no trial is longer than {self._limit}. "
                "Fix the sizes in `inputs`."
            )
            edits.append(Edit.assumed("declared_shape", summary, "A longer trial would take too much time."))
        if self._tokenizer and rows and len(self._tokenizer) > rows:
            summary = (
                f"The tokenizer has {len(self._tokenizer):,} tokens, and the model only {rows:,}, so it fails on text "
                "with any of the others. Check that they belong together; added tokens need resize_token_embeddings()."
            )
            edits.append(Edit.assumed("preprocessing", summary, "The trials have other ids in their place."))
        return edits

    def _feed(
        self,
        lengths: Sequence[int],
        side: str = "right",
        choices: int = _CHOICES,
        *,
        in_pairs: bool = False,
        is_drawn: bool = False,
    ) -> Tensors:
        lengths = [min(length, self._limit) for length in lengths for _ in range(choices if self._has_choices else 1)]
        rows = [self._row(length, in_pairs, is_drawn) for length in lengths]
        pad = getattr(self._tokenizer, "pad_token_id", None)
        if pad is None or pad >= (self._setting("vocab_size") or np.inf):
            pad = getattr(self._config, "pad_token_id", None)
        fill = {"input_ids": pad or 0}
        width, feed = max(len(row["input_ids"]) for row in rows), {}
        for name in self._names:
            ends = [(0, width - len(row[name]))[:: 1 if side == "right" else -1] for row in rows]
            padded = [
                np.pad(row[name], end, constant_values=fill.get(name, 0)) for row, end in zip(rows, ends, strict=True)
            ]
            feed[name] = np.array(padded, np.int64).reshape(-1, *[choices] * self._has_choices, width)
        return feed

    def _row(self, length: int, in_pairs: bool, is_drawn: bool) -> dict[str, Any]:
        if not self._tokenizer:
            return self._drawn(length, in_pairs)
        start = int(self._random.integers(len(_WORDS)))
        words = list(islice(cycle(_WORDS), start, start + length))
        texts = [" ".join(words[: length // 2]), " ".join(words[length // 2 :])] if in_pairs else [" ".join(words)]
        row = self._encoded(texts, max(length, self._tokenizer.num_special_tokens_to_add(in_pairs) + len(texts)))
        ids = np.array(row["input_ids"])
        is_kept = ids < (self._setting("vocab_size") or np.inf)
        is_kept &= np.isin(ids, self._tokenizer.all_special_ids) | (not is_drawn)
        if is_drawn or not is_kept.all():
            row["input_ids"] = np.where(is_kept, ids, self._ids(len(ids)))
        return row

    def _encoded(self, texts: list[str], length: int | None) -> dict[str, Any]:
        try:
            return dict(self._tokenizer(*texts, truncation=length is not None, max_length=length))
        except Exception as error:  # Those that want boxes or tables raise whatever they trip over.
            message = (
                f"{type(self._tokenizer).__name__} needs more than text, so the model cannot be fed: {gist(error)}"
            )
            raise ModelkilnError("unsupported_op", message, "Export it with torch.export, and upload that.") from error

    def _drawn(self, length: int, in_pairs: bool) -> dict[str, Any]:
        """A row without a tokenizer. It ends in the token that marks the end, by which some heads find their place."""
        ids = self._ids(length)
        if isinstance(end := getattr(self._config, "eos_token_id", None), int) and end < self._config.vocab_size:
            ids[-1] = end
        return {
            "input_ids": ids,
            "attention_mask": np.ones(length),
            "token_type_ids": (np.arange(length) >= length / 2) * in_pairs,
        }

    def _ids(self, count: int) -> Any:
        rows = self._setting("vocab_size") or 2
        special = [getattr(self._config, f"{kind}_token_id", None) for kind in ("pad", "eos")]
        special += self._tokenizer.all_special_ids if self._tokenizer else []
        return self._random.choice(
            np.setdiff1d(np.arange(rows), [each for each in special if type(each) is int]), count
        )
