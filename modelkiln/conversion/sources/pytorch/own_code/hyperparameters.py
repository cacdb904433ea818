"""The arguments that a checkpoint holds for the class or function that builds its model."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed

_LIGHTNINGS = "hyper_parameters"
_PLAIN = (bool, int, float, str, list, tuple, type(None))


def saved_arguments(builder: Any, content: Any, given: Collection[str] = ()) -> dict[str, Any]:
    """Those in a Lightning checkpoint, which states that they built the model. The caller has `given` others."""
    if not isinstance(content, Mapping) or _LIGHTNINGS not in content:
        return {}
    saved, parameters = _settings(content[_LIGHTNINGS]), _parameters(builder)
    if (whole := content.get("hparams_name")) in parameters:  # They were one argument.
        saved = {whole: content[_LIGHTNINGS]}
    # Lightning's own loader passes all of them to a module that takes any keywords.
    takes_all = hasattr(builder, "save_hyperparameters") and _takes_any_keyword(builder)
    return {name: value for name, value in saved.items() if (takes_all or name in parameters) and name not in given}


def about_arguments(builder: Any, content: Any, given: Collection[str] = ()) -> Iterator[Edit]:
    """Say what the checkpoint has decided, and warn where it records a setting that the model is built without."""
    if saved := saved_arguments(builder, content, given):
        summary = f"Built the model with {listed(f'{name}={value!r:.40}' for name, value in saved.items())}."
        yield Edit.inferred("code", summary, "The checkpoint's hyper_parameters say so.", saved)
    if not isinstance(content, Mapping):
        return
    defaults = {name: each.default for name, each in _parameters(builder).items() if name not in (*given, *saved)}
    differing = {
        name: value
        for settings in (content, *(_settings(held) for key, held in content.items() if key != _LIGHTNINGS))
        for name, value in settings.items()
        if name in defaults and _is_a_setting(value) and _as_text(value) != _as_text(defaults[name])
    }
    if _takes_any_keyword(builder) and content.get("hparams_name") not in saved:
        rest = _settings(content.get(_LIGHTNINGS)).items()
        differing |= {name: value for name, value in rest if name not in (*given, *saved, *defaults)}
    if differing:
        arguments = listed(f"{name}={value!r:.40}" for name, value in differing.items())
        summary = (
            f"The checkpoint records {arguments}, and the model was built with its defaults instead. If it was "
            'trained with those values, give them in `code`, as in "model.py:Net(classes=3)".'
        )
        yield Edit.assumed("code", summary, "Only their names suggest that they are its arguments.", differing)


def _settings(held: Any) -> Mapping[str, Any]:
    """The entries of a mapping, or the attributes of an object such as argparse's."""
    if isinstance(held, Mapping):
        return held
    return {} if isinstance(held, torch.nn.Module | torch.Tensor) else getattr(held, "__dict__", {})


def _is_a_setting(value: Any) -> bool:
    """Whether it is a plain value or a whole configuration, and not weights or an optimiser's state."""
    return isinstance(value, _PLAIN) or any(isinstance(each, int | float | str) for each in _settings(value).values())


def _as_text(value: Any) -> str:
    """A text that equal settings share, though JSON has turned a tuple into a list or 1.0 into 1."""
    if isinstance(value, list | tuple):
        return str([*map(_as_text, value)])
    return repr(float(value) if isinstance(value, int | float) else value)


def _parameters(builder: Any) -> dict[str, inspect.Parameter]:
    """The builder's named parameters, and those that its `**kwargs` may hand on to a base class."""
    bases = [base for base in getattr(builder, "__mro__", ())[1:] if "__init__" in vars(base)]
    named: dict[str, inspect.Parameter] = {}
    for each in (builder, *(base for base in bases if base not in (torch.nn.Module, object))):
        own = inspect.signature(each).parameters.items()
        named = {name: one for name, one in own if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)} | named
        if not _takes_any_keyword(each):
            break
    return named


def _takes_any_keyword(builder: Any) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(builder).parameters.values())
