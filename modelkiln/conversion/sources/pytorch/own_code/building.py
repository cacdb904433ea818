"""Build or unpickle the author's module, and give it its weights."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.report import Findings
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.sources.pytorch.own_code import checkpoint
from modelkiln.conversion.sources.pytorch.own_code.hyperparameters import (
    about_other_settings,
    about_saved_arguments,
    saved_arguments,
)
from modelkiln.conversion.sources.uploaded_code import UploadedCode

_NAME_A_BUILDER = (
    'Set `code` to what builds the model: "model.py:Net", "model.py:Net(classes=3)", or a function of no arguments.'
)
_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


@dataclass(frozen=True)
class _Build:
    """A way to build the module."""

    call: Callable[[], Any]
    builder: Any = None  # The class or function, unless the code holds the module itself.
    given: Collection[str] = ()  # The arguments that the option `code` gives it.
    saved: Mapping[str, Any] = field(default_factory=dict)  # Those that the checkpoint does.


class ModuleMaker:
    """The way to the author's module. Creating it imports the code that is needed, and builds nothing yet."""

    def __init__(self, code: UploadedCode, file: File) -> None:
        self._code, self._file = code, file
        code.named_module()
        self._content = checkpoint.read_checkpoint(file, code)
        self._whole = None if code.builder else checkpoint.whole_module(self._content, file)
        self._classes = {} if code.builder or self._whole else dict(code.classes_with("forward"))
        self._build: _Build | None = None

    def make(self, findings: Findings) -> torch.nn.Module:
        """The module with its weights, in eval mode. One that the code or the file holds whole is always the same."""
        if self._whole:
            module, edits = self._whole
        else:
            self._build = self._build or (self._named() if self._code.builder else self._fitting_class(findings))
            module = _built(self._build)
            prefix, loading = checkpoint.load_weights(module, self._content, self._file)
            edits = [*self._about_arguments(self._build, module, prefix), *loading]
        findings.record(*edits, *_prepare(module := _unwrapped(module)))
        return module

    def _about_arguments(self, build: _Build, module: torch.nn.Module, prefix: str) -> Iterator[Edit]:
        if build.builder:
            yield from about_saved_arguments(build.saved, prefix)
            yield from about_other_settings(build.builder, type(module), self._content, [*build.given, *build.saved])

    def _named(self) -> _Build:
        target, arguments, keywords = self._code.target()
        if isinstance(target, torch.nn.Module) or not callable(target):
            return _Build(lambda: target)
        signature = inspect.signature(target)
        given = signature.bind_partial(*arguments[: len(signature.parameters)]).arguments.keys() | keywords.keys()
        saved = saved_arguments(target, self._content, given)
        try:
            signature.bind(*arguments, **keywords, **saved)
        except TypeError as error:
            message = f"{self._code.builder} cannot be called: {gist(error)}."
            raise ModelkilnError("invalid_options", message, _NAME_A_BUILDER) from error
        return _Build(lambda: target(*arguments, **keywords, **saved), target, given, saved)

    def _fitting_class(self, findings: Findings) -> _Build:
        """The one class whose tensors are exactly the file's. One that leaves some over may be a part of the model."""
        classes = {name: each for name, each in self._classes.items() if issubclass(each, torch.nn.Module)}
        content, left_over, needing = self._content, dict[str, list[str]](), []
        for name, each in classes.items():
            try:
                inspect.signature(each).bind(**(saved := saved_arguments(each, content)))
            except TypeError:
                needing.append(name)
                continue
            if (beside := checkpoint.weights_beside(content, each(**saved))) is not None:
                left_over[name] = beside
        fitting = [name for name, names in left_over.items() if not names]
        if len(fitting) != 1:
            known = f"{len(fitting)} of the upload's classes fit them: {listed(fitting or classes) or 'it has none'}"
            message = f"{self._file.name} holds only weights, and {known}."
            message += f" Without arguments, {listed(needing)} cannot be built." * bool(needing and not fitting)
            message += f" Only some of the weights fit {listed(left_over)}." * bool(left_over and not fitting)
            suggestions = [{"code": name} for name in fitting or left_over]
            raise ModelkilnError("needs_options", message, _NAME_A_BUILDER, suggested_options=suggestions)
        chosen, evidence = classes[fitting[0]], "No other class has exactly those tensors."
        findings.record(Edit.inferred("code", f"Built {fitting[0]}, which the weights fit.", evidence))
        saved = saved_arguments(chosen, content)
        return _Build(lambda: chosen(**saved), chosen, saved=saved)


def _built(build: _Build) -> torch.nn.Module:
    if not isinstance(module := build.call(), torch.nn.Module):
        message = f"`code` gives a {type(module).__name__}, which is not a torch.nn.Module."
        raise ModelkilnError("invalid_options", message, _NAME_A_BUILDER)
    return _unwrapped(module)


def _unwrapped(module: Any) -> torch.nn.Module:
    """The module inside those that only spread it over GPUs or compile it."""
    while isinstance(module, _WRAPPERS) or "_orig_mod" in module._modules:
        module = module.module if isinstance(module, _WRAPPERS) else module._orig_mod
    return module  # type: ignore[no-any-return]


def _prepare(module: torch.nn.Module) -> list[Edit]:
    module.eval()
    edits = [
        Edit.inferred("inference_mode", "Called the model's eval().", "PyTorch models run inference in eval mode.")
    ]
    if {weight.dtype for weight in module.parameters()} & {torch.float16, torch.bfloat16}:
        module.float()
        summary = "The weights have half precision. The model computes in float32; set `precision` to reduce that."
        edits.append(Edit.inferred("compatibility", summary, "Each such weight is exact in float32."))
    if training := [name for name, part in module.named_modules() if part.training]:
        summary = f"The model's own code keeps {listed(name or 'itself' for name in training)} in training mode."
        edits.append(Edit.assumed("inference_mode", summary, "It stays so after eval().", training))
    return [edit.on_both_sides() for edit in edits]
