"""The arguments that a checkpoint holds for the class or function that builds its model."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed

_LIGHTNINGS = "hyper_parameters"
_MOST_NESTING = 4
_WITHOUT_EFFECT = re.compile(r"device|pretrained|lr|learning_rate|weight_decay|\w*dropout\w*")  # In inference.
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


def about_saved_arguments(saved: Mapping[str, Any], prefix: str) -> Iterator[Edit]:
    """`prefix` is that of the module's weights. Behind one, the arguments are those of the module around it."""
    summary, evidence = f"Built the model with {_spelt_out(saved)}.", "The checkpoint's hyper_parameters say so."
    if saved and prefix not in ("", "module."):
        summary += f" Those were given to the module that holds it as {prefix[:-1]}. Confirm them in `code`."
        yield Edit.assumed("code", summary, evidence, saved)
    elif saved:
        yield Edit.inferred("code", summary, evidence, saved)


def about_other_settings(builder: Any, built: type, content: Any, given: Collection[str]) -> Iterator[Edit]:
    """Warn where a checkpoint records a setting under the name of an argument that was left at its default."""
    if not isinstance(content, Mapping):
        return
    is_open, is_one_argument = _takes_any_keyword(builder), content.get("hparams_name") in given
    parameters = (_parameters(built) if is_open else {}) | _parameters(builder)
    left = {name: each.default for name, each in parameters.items() if name not in given}
    recorded = {key: held for key, held in content.items() if not (is_one_argument and key == _LIGHTNINGS)}
    differing = {
        name: value
        for name, value in _entries(recorded, _MOST_NESTING)
        if name in left and _is_a_setting(value) and _as_text(value) != _as_text(left[name])
    }
    if is_open:
        rest = _settings(recorded.get(_LIGHTNINGS)).items()
        differing |= {name: value for name, value in rest if name not in (*given, *left)}
    if differing := {name: value for name, value in differing.items() if not _WITHOUT_EFFECT.fullmatch(str(name))}:
        summary = (
            f"The checkpoint records {_spelt_out(differing)}, and the model was built with its defaults instead. If it "
            'was trained with those values, give them in `code`, as in "model.py:Net(classes=3)".'
        )
        yield Edit.assumed("code", summary, "Only their names suggest that they are its arguments.", differing)


def _spelt_out(arguments: Mapping[str, Any]) -> str:
    return listed(f"{name}={value!r:.40}" for name, value in arguments.items())


def _entries(held: Any, depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in _settings(held).items() if depth else ():
        yield name, value
        yield from _entries(value, depth - 1)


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
    if not callable(value) and (settings := _settings(value)):
        return str(sorted((str(name), repr(each)) for name, each in settings.items()))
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
