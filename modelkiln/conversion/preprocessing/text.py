"""Make samples from lines of text."""

from typing import Any

import numpy as np

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.preprocessing.files import MOST_EXAMPLES, share, spread, text_of
from modelkiln.conversion.preprocessing.preparation import Preparation
from modelkiln.conversion.recognise.found import File

_IDS = "input_ids"
_MOST_TOKENS = 512
_MOST_CHARACTERS = 2**15  # Of one text. The tokenizer would work through all of it before it cuts.
_RESERVED_POSITIONS = 2  # RoBERTa and its kin keep the first positions for padding.


def from_lines(files: list[File], preparation: Preparation) -> Tensors:
    strings = [spec for spec in preparation.inputs.values() if spec.dtype == "string"]
    if len(strings) != 1 and not takes_tokens(preparation):
        return {}
    lines = [line for file in files for line in text_of(file).split("\n") if line.strip()]
    if not lines:
        message = f"There is no text in {listed(file.name for file in files)}."
        raise ModelkilnError("invalid_options", message, "Put one example on each line.")
    if takes_tokens(preparation):
        return tokenised([[line] for line in lines], "line", preparation)
    taken = [line[:_MOST_CHARACTERS] for line in spread(lines, MOST_EXAMPLES)]
    summary = f"The samples for {strings[0].name} are {share(len(taken), len(lines), 'line')} of text."
    preparation.say(summary, "It is the only input of strings.")
    return {strings[0].name: np.array(taken).reshape(-1, *[1] * (len(strings[0].shape or ()) - 1))}


def takes_tokens(preparation: Preparation) -> bool:
    return _IDS in preparation.inputs


def tokenised(rows: list[list[str]], noun: str, preparation: Preparation) -> Tensors:
    """The inputs for rows that each have one text, or a pair."""
    processors, fixed = preparation.processors, (preparation.inputs[_IDS].shape or [None])[-1]
    if not (tokenizer := processors.tokenizer):
        message = f"The model takes {_IDS}, and the upload has no tokenizer to make them from text."
        raise ModelkilnError("missing_files", message, "Add its tokenizer.json and tokenizer_config.json.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
    taken = spread(rows, MOST_EXAMPLES)
    first, *second = ([text[:_MOST_CHARACTERS] for text in column] for column in zip(*taken, strict=True))
    settings = processors.settings("config_sentence_transformers.json")
    prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"), "")
    columns = [[prompt + text for text in first], *second]
    if processors.settings("sentence_bert_config.json").get("do_lower_case"):
        columns = [[text.lower() for text in column] for column in columns]
    try:
        given = tokenizer(
            *columns,
            truncation=True,
            max_length=fixed if isinstance(fixed, int) else _longest(tokenizer, preparation),
            padding="max_length" if isinstance(fixed, int) else "longest",
            padding_side="left" if preparation.is_a_decoder else None,
            return_token_type_ids="token_type_ids" in preparation.inputs,
            return_attention_mask=True,
            return_tensors="np",
        )
    except MemoryError:
        raise
    except Exception as error:  # It raises whatever it trips over.
        message = f"{type(tokenizer).__name__} cannot prepare the samples: {gist(error)}"
        raise ModelkilnError(
            "invalid_options", message, "Send the preprocessed inputs as arrays in an .npz file."
        ) from error
    summary = (
        f"Made the samples from {share(len(taken), len(rows), noun)} with {type(tokenizer).__name__}, "
        f"padded or cut to {given[_IDS].shape[1]} tokens."
    )
    preparation.say(summary, "The folder has that tokenizer.")
    return preparation.taken_from(dict(given))


def _longest(tokenizer: Any, preparation: Preparation) -> int:
    config, own = map(preparation.processors.settings, ("config.json", "sentence_bert_config.json"))
    config = config.get("text_config") or config
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    limits = (own.get("max_seq_length"), tokenizer.model_max_length, positions and positions - _RESERVED_POSITIONS)
    return int(min(filter(None, (*limits, _MOST_TOKENS))))
