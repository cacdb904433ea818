"""Choose between a model's own weights and a state_dict that was uploaded beside it."""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.conversion.recognise.found import File, FoundModel, Kind
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.pytorch.program import Program, Weights
from modelkiln.conversion.sources.weights_choice import Fit, choose_weights

_MOST_NESTING = 3

_log = logging.getLogger(__name__)


def other_weights(found: FoundModel, program: Program, context: Context) -> Weights:
    """The weights to put in place of the model's own, by its names for them. Empty if it keeps its own."""
    own = program.weights()

    @functools.lru_cache(1)
    def fitting(file: File) -> dict[str, Weights]:
        renamed = {place: _under_own_names(tensors_in(saved), program) for place, saved in state_dicts(_read(file))}
        return {place: weights for place, weights in renamed.items() if weights}

    def fit_of(file: File) -> Fit:
        if not fitting(file):
            return Fit.UNFIT
        return Fit.SAME if all(are_same(weights, own) for weights in fitting(file).values()) else Fit.OTHER

    beside = [file for file in found.others if file.kind is Kind.TORCH_PICKLE]
    chosen = choose_weights(found.main, beside, fit_of, context)
    if chosen is None:
        return {}
    found.also_read.append(chosen)
    (place, weights), *rivals = fitting(chosen).items()
    if differing := [name for name, other in rivals if not are_same(other, weights)]:
        summary = (
            f"{chosen.name} holds several sets of weights; took {place}, and not {listed(differing)}. For another, "
            "save it as a file of its own and name that in `weights`."
        )
        context.findings.record(Edit.assumed("weights_choice", summary, "It comes first.", [chosen.name]))
    if lacking := [name for name in own if name not in weights]:
        summary = f"{chosen.name} does not hold the buffers {listed(lacking)}, so they keep the model's values."
        evidence = "A state_dict leaves out buffers that are not persistent, but so does one of parameters alone."
        context.findings.record(Edit.assumed("weights_choice", summary, evidence, lacking))
    if constants := _constants(program):
        summary = (
            f"The model also holds constants that no state_dict has: {listed(constants)}. If its code made them from "
            f"the weights, load {chosen.name} into the model and save that again."
        )
        context.findings.record(Edit.assumed("weights_choice", summary, "They keep their values.", constants))
    return weights


def _constants(program: Program) -> list[str]:
    """The tensors of real numbers that it stores besides its parameters and buffers."""
    own, stored = program.weights(), program.dataflow().stored
    tensors = {value.name: content for value, content in stored.items() if isinstance(content, torch.Tensor)}
    return [name for name, each in tensors.items() if name not in own and each.is_floating_point() and each.numel() > 1]


def replace_weights(programs: Sequence[Program], weights: Weights) -> None:
    """Copy the weights into each program, and read them back: a tensor that has two names can hold only one value."""
    for program in programs:
        own = program.weights()
        for name, tensor in weights.items():
            own[name].detach().copy_(tensor)
        if not are_same(weights, program.weights()):
            message = "The chosen weights differ between layers that share one tensor in the model."
            raise ModelkilnError("invalid_options", message, "Load them into the model, and save that again.")


def _read(file: File) -> Any:
    try:
        with file.path.open("rb") as stream:
            return torch.load(stream, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception:  # It raises whatever it trips over, and refuses all that is not plain data.
        _log.exception("%s cannot be loaded as plain tensors", file.name)
        return None


def state_dicts(content: Any, place: str = "") -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Each mapping with tensors in a checkpoint, and the keys that lead to it."""
    content = content.state_dict() if isinstance(content, torch.nn.Module) else content
    if not isinstance(content, Mapping | list | tuple) or place.count("[") > _MOST_NESTING:
        return
    if isinstance(content, Mapping) and tensors_in(content):
        yield place or "its top level", content
    for name, inner in content.items() if isinstance(content, Mapping) else enumerate(content):
        yield from state_dicts(inner, f"{place}[{name!r}]")


def tensors_in(saved: Mapping[Any, Any]) -> Weights:
    return {str(name): value for name, value in saved.items() if isinstance(value, torch.Tensor)}


def _under_own_names(weights: Weights, program: Program) -> Weights:
    """The weights if they have all of the model's parameters. A wrapper such as DataParallel prefixes their names."""
    own, required = program.weights(), program.parameter_names()
    first = next(iter(required or own), None)
    prefixes = (name.removesuffix(first) for name in weights if first and f".{name}".endswith(f".{first}"))
    fits = []
    for prefix in prefixes:
        renamed = {name: weights[prefix + name] for name in own if prefix + name in weights}
        if renamed.keys() >= set(required) and all(tensor.shape == own[name].shape for name, tensor in renamed.items()):
            fits.append(renamed)
    return fits[0] if len(fits) == 1 else {}


def are_same(weights: Weights, others: Weights) -> bool:
    return all(
        name in others and torch.equal(one.to(others[name].dtype), others[name]) for name, one in weights.items()
    )
