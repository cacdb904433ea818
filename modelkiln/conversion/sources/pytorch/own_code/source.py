"""Build or unpickle the author's module, and give it its weights."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.recognise.found import File, FoundModel
from modelkiln.conversion.sources.interface import Context, Source
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel, are_the_same
from modelkiln.conversion.sources.pytorch.eager.source import eager_source
from modelkiln.conversion.sources.pytorch.own_code import checkpoint
from modelkiln.conversion.sources.pytorch.own_code.arguments import find_arguments
from modelkiln.conversion.sources.uploaded_code import UploadedCode

_Build = Callable[[], Any]

_NAME_A_BUILDER = (
    'Set `code` to what builds the model: "model.py:Net", "model.py:Net(classes=3)", or a function of no arguments.'
)
_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def load(found: FoundModel, context: Context) -> Source:
    code, file, findings = UploadedCode(found, context), found.main, context.findings
    code.named_module()
    content = checkpoint.read_checkpoint(file, code)
    build = None
    if not code.builder and (whole := checkpoint.whole_module(content, file)):
        module, edits = whole
    else:
        build = _named_builder(code, content, context) if code.builder else _fitting_class(code, content, file, context)
        module = _built(build)
        edits = checkpoint.load_weights(module, content, file)
    findings.record(*edits, *_prepare(module := _unwrapped(module)))
    arguments = find_arguments(module, context)
    findings.inputs, example = arguments.inputs, arguments.examples[0]
    results = arguments.model.run(example)
    source = eager_source(arguments.model, Signature(arguments.inputs, []), arguments.examples, results, context)
    if build and are_the_same(results, arguments.model.run(example)):
        checkpoint.load_weights(again := _built(build), content, file)
        _prepare(again)
        _refuse_made_up_values(arguments.model, again, example, results, file)
    return source


def _named_builder(code: UploadedCode, content: Any, context: Context) -> _Build:
    target, arguments, keywords = code.target()
    if isinstance(target, torch.nn.Module) or not callable(target):
        return lambda: target
    signature = inspect.signature(target)
    given = signature.bind_partial(*arguments[: len(signature.parameters)]).arguments.keys() | keywords.keys()
    saved = {name: value for name, value in _hyperparameters(target, content).items() if name not in given}
    try:
        signature.bind(*arguments, **keywords, **saved)
    except TypeError as error:
        raise ModelkilnError(
            "invalid_options", f"{code.builder} cannot be called: {gist(error)}.", _NAME_A_BUILDER
        ) from error
    context.findings.record(*_about_hyperparameters(saved))
    return lambda: target(*arguments, **keywords, **saved)


def _hyperparameters(builder: Any, content: Any) -> dict[str, Any]:
    """The builder's arguments that a checkpoint holds, as Lightning's does."""
    saved = content.get("hyper_parameters") if isinstance(content, Mapping) else None
    own = inspect.signature(builder).parameters
    return {name: value for name, value in saved.items() if name in own} if isinstance(saved, Mapping) else {}


def _about_hyperparameters(saved: Mapping[str, Any]) -> list[Edit]:
    summary = f"Built the model with {listed(f'{name}={value!r:.40}' for name, value in saved.items())}."
    return [Edit.inferred("code", summary, "The checkpoint's hyper_parameters say so.", saved)] if saved else []


def _fitting_class(code: UploadedCode, content: Any, file: File, context: Context) -> _Build:
    """The one class whose tensors are exactly the file's."""
    classes = {name: each for name, each in code.classes_with("forward") if issubclass(each, torch.nn.Module)}
    fitting = []
    for name, each in classes.items():
        try:
            inspect.signature(each).bind(**(saved := _hyperparameters(each, content)))
        except TypeError:
            continue
        fitting += [name] * checkpoint.fits(content, each(**saved))
    if len(fitting) != 1:
        known = f"{len(fitting)} of the upload's classes fit them: {listed(fitting or classes) or 'it has none'}"
        suggestions = [{"code": name} for name in fitting]
        message = f"{file.name} holds only weights, and {known}."
        raise ModelkilnError("needs_options", message, _NAME_A_BUILDER, suggested_options=suggestions)
    chosen = classes[fitting[0]]
    saved = _hyperparameters(chosen, content)
    evidence = "No other class has exactly those tensors."
    context.findings.record(
        Edit.inferred("code", f"Built {fitting[0]}, which the weights fit.", evidence), *_about_hyperparameters(saved)
    )
    return lambda: chosen(**saved)


def _built(build: _Build) -> torch.nn.Module:
    if not isinstance(module := build(), torch.nn.Module):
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


def _refuse_made_up_values(
    model: EagerModel, again: torch.nn.Module, example: Tensors, results: Tensors, file: File
) -> None:
    """A tensor that is drawn at random and is no parameter or buffer is not saved, so the trained model is lost."""
    if again is model.module or are_the_same(results, replace(model, module=again).run(example)):
        return
    message = f"Each time that the model is built and given {file.name}, it computes something else."
    hint = (
        "It draws random values that no state_dict holds. Keep them with register_buffer(), or upload what "
        "torch.save(model) writes."
    )
    raise ModelkilnError("missing_files", message, hint)
