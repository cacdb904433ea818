"""Make a decoder-only language model one graph, for its prompt and for each later token, with its cache as state."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.report import Findings, TensorSpec
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.input_shapes import asked_inputs
from modelkiln.conversion.core.original import Original
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel
from modelkiln.conversion.sources.pytorch.eager.source import eager_source
from modelkiln.conversion.sources.pytorch.huggingface.cache import (
    PAST,
    PRESENT,
    CacheLayout,
    has_attention,
    unknown_kind,
)
from modelkiln.conversion.sources.pytorch.huggingface.loaded import tensors_of

_IDS, _MASK = "input_ids", "attention_mask"
# What models call their cache, among their results and their arguments. Uploaded code may have the older names.
_CACHES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
_CACHED_TOKENS = (5, 10)  # In the two examples. No other free size of theirs is the same.
_WITHOUT_CACHE = "Without a cache it can still score text, or generate by taking the whole sequence in each call."


class DecoderOriginal(Original):
    """The library's model with the library's own cache, called as `generate` calls it."""

    def __init__(self, module: Any, signature: Signature) -> None:
        self.signature, self._model = signature, EagerModel(module, self._call)
        self.cache: dict[str, Any] = {}  # What the last call returned, by the model's name for it.

    def reset(self) -> None:
        self.cache = {}

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        results = self._model.run({name: feed[name] for name in self.signature.input_names})
        return {name: results[name] for name in names}

    def _call(self, module: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
        arguments = dict(tensors)
        if _takes_positions(module):
            positions = module._prepare_position_ids_for_generation(tensors[_IDS], tensors)
            arguments["position_ids"] = positions[..., -tensors[_IDS].shape[-1] :]
        results = module(**arguments, **self.cache, use_cache=True)
        self.cache = {name: value for name, value in results.items() if name in _CACHES}
        return tensors_of(results)


def with_cache(plain: Source, module: Any, examples: Sequence[Tensors], context: Context) -> Source:
    """The source for a model that generates. `plain` is the one without a cache, and stays if the model has none."""
    signature, name = plain.original.signature, type(module).__name__
    original = DecoderOriginal(module, signature)
    try:
        original.run(examples[0], [])
    except RunError as error:
        raise _refusal(f"{name} does not run with its cache: {error}", name) from error
    if not original.cache:
        context.findings.record(without_cache(f"{name} returns none."))
        return plain
    argument, cache = next(iter(original.cache.items()))
    if kind := unknown_kind(cache):
        what = "state of its own" if kind in ("list", "tuple") else f"a cache of the kind {kind}"
        message = f"{name} keeps {what}. Only a cache of keys and values for each token can be converted."
        raise _refusal(message, name, is_recurrent=not has_attention(cache))
    if _MASK not in signature.input_names:
        raise _refusal(f"{name} gets no {_MASK}, which would say how many tokens its cache has.", name)
    _refuse_a_fixed_length(signature, context)

    layout = CacheLayout.of(cache)
    examples = [_behind_a_cache(*pair, original, layout) for pair in zip(examples, _CACHED_TOKENS, strict=True)]
    state = layout.state(examples[0], (signature.inputs[0].shape or [1])[0] or 1)
    original.signature = replace(signature, state=state, history_mask=_MASK, usual_sizes={})
    original.input_facts = plain.original.input_facts
    explicit = _with_explicit_cache(module, signature.input_names, argument, layout)
    try:
        results = explicit.run(examples[0])
    except RunError as error:
        raise _refusal(f"{name} needs more of its cache than keys and values: {error}", name) from error
    inputs: list[TensorSpec] = [*signature.inputs, *(piece.spec for piece in state)]
    outputs = [*signature.output_names, *(piece.output for piece in state)]
    of_the_graph = replace(
        context, options=context.options.model_copy(update={"outputs": outputs}), findings=Findings()
    )
    exporter = eager_source(explicit, Signature(inputs, []), examples, results, of_the_graph).exporter
    summary = f"{_MASK} covers the cached tokens and then the new ones. The positions follow from it, as in generate()."
    context.findings.record(
        Edit.checked("state", summary, "Validation calls the library's model in the same way.", [_MASK])
    )
    return replace(plain, original=original, exporter=exporter)


def without_cache(evidence: str) -> Edit:
    summary = "The result has no key-value cache, so each call takes the whole sequence."
    return Edit.inferred("state", summary, evidence)


def _with_explicit_cache(module: Any, inputs: Sequence[str], argument: str, layout: CacheLayout) -> EagerModel:
    def call(module: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
        arguments: dict[str, Any] = {name: tensors[name] for name in inputs}
        mask, new = tensors[_MASK], tensors[_IDS].shape[-1]
        # Triton cannot begin with an empty cache. Its one token of zeros, which the mask leaves out, becomes padding.
        uncovered = mask.new_zeros(mask.shape[0], layout.longest(tensors))[:, mask.shape[-1] - new :][:, :1]
        arguments[_MASK] = mask = torch.cat([uncovered, mask], -1)
        tokens_seen = mask.shape[-1] - new
        if _takes_positions(module):
            arguments["position_ids"] = ((mask.cumsum(-1) - 1) * mask)[:, tokens_seen:]
        cache = layout.cache(tensors, tokens_seen)
        results = module(**arguments, **{argument: cache}, use_cache=True)
        return tensors_of(results) | layout.tensors(cache, PRESENT)

    return EagerModel(module, call)


def _behind_a_cache(example: Tensors, count: int, original: DecoderOriginal, layout: CacheLayout) -> Tensors:
    """An example as a later call, whose cache holds the example's first tokens."""
    earlier = {name: array[:, :count] for name, array in example.items()}
    original.reset()
    original.run(earlier, [])
    (own,) = original.cache.values()
    cache = {name: tensor.numpy() for name, tensor in layout.tensors(own, PAST).items()}
    original.reset()
    return example | {_MASK: np.concatenate([earlier[_MASK], example[_MASK]], -1)} | cache


def _takes_positions(module: Any) -> bool:
    return "position_ids" in inspect.signature(module.forward).parameters


def _refuse_a_fixed_length(signature: Signature, context: Context) -> None:
    for name, entry in asked_inputs(signature.inputs, context.options).items():
        if entry.shape and isinstance(entry.shape[-1], int):
            message = f"The length of {name} cannot be fixed, since one graph takes both the prompt and later tokens."
            hint = f"Give -1 for that length. {_WITHOUT_CACHE}"
            raise ModelkilnError("invalid_options", message, hint, suggested_options=[{"use_cache": False}])


def _refusal(message: str, name: str, *, is_recurrent: bool = False) -> ModelkilnError:
    if is_recurrent:  # Its code loops over the tokens, and trying it without a cache would take minutes.
        hint = "Export one step of it with torch.export, with its state as inputs and outputs, and upload that."
        return ModelkilnError("unsupported_op", message, hint, operators={name: []})
    hint = f"Set `use_cache` to false. {_WITHOUT_CACHE}"
    return ModelkilnError(
        "unsupported_op", message, hint, operators={name: []}, suggested_options=[{"use_cache": False}]
    )
