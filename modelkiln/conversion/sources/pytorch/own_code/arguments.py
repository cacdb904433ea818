"""Work out a module's inputs from its forward(), the option `inputs` and the samples, and find examples of them."""

import inspect
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.report import Dimension, TensorSpec
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.input_shapes import normal_dtype
from modelkiln.conversion.core.sample_files import read_arrays
from modelkiln.conversion.core.tensors import BATCH, Array, Tensors, tiled
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.pytorch.eager.model import EagerModel

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_TYPES = ("float32", "int64", "bool")
_FEEDABLE = {*_TYPES, "float16", "float64", "int8", "int16", "int32", "uint8"}
_MOST_TYPINGS = 81
# Odd sizes take the branches that pad. Round ones suit a U-Net, and the last a sound.
_SIZES = (37, 45, 32, 64, 96, 224, 256, 12, 8, 512, 16000, 8192)


@dataclass(frozen=True)
class Arguments:
    """A module with its way of being called, its inputs, and two examples that differ in every free size."""

    model: EagerModel
    inputs: list[TensorSpec]
    examples: list[Tensors]


def find_arguments(module: torch.nn.Module, context: Context) -> Arguments:
    asked, samples = (
        {entry.name: entry for entry in context.options.inputs},
        read_arrays(context.samples),
    )
    parameters = inspect.signature(module.forward).parameters
    required = [name for name, each in parameters.items() if each.default is each.empty and each.kind not in _VARIADIC]
    if len(samples) == 1 and len(only := list(asked) or required) == 1 and samples.keys().isdisjoint(parameters):
        samples = {only[0]: next(iter(samples.values()))}
    takes_any = any(each.kind in _VARIADIC for each in parameters.values())
    is_by_name = not parameters.keys().isdisjoint([*asked, *samples])
    names = [
        *asked,
        *(name for name in samples if name not in asked and (name in parameters or takes_any or not is_by_name)),
    ]
    names = sorted(names, key=[*parameters, *names].index) if is_by_name else names
    shapes = {name: _shape(asked[name].shape if name in asked else None, samples.get(name)) for name in names}
    lacking = [name for name in required if name not in names] if is_by_name else required[len(names) :]
    if lacking := [*lacking, *(name for name, shape in shapes.items() if shape is None)] or (
        [] if names else ["input"]
    ):
        example = ", ".join(f'{{"name": "{name}", "shape": ["batch", 3, 224, 224]}}' for name in lacking)
        message = f"The model's code does not say what shape {listed(lacking)} has."
        raise ModelkilnError(
            "needs_options", message, f'Send arrays as `samples`, or give it: {{"inputs": [{example}]}}.'
        )
    model = _as_called(module, names, parameters, is_by_name=is_by_name)
    context.findings.record(*_about_the_call(names, parameters, is_by_name=is_by_name))
    typed = {name: normal_dtype(entry.dtype) for name, entry in asked.items() if entry.dtype}
    if unfit := [f"{name} is {dtype}" for name, dtype in typed.items() if dtype not in _FEEDABLE]:
        message = f"{listed(unfit)}, which cannot be fed to both PyTorch and ONNX Runtime."
        raise ModelkilnError("invalid_options", message, "Use float32, float16, int64, int32, uint8 or bool.")
    choices = [[typed[name]] if name in typed else _likely_types(samples.get(name)) for name in names]
    specs, examples = _first_run(model, {name: shapes[name] or [] for name in names}, choices, samples)
    if guessed := [f"{spec.name} to be {spec.dtype}" for spec in specs if spec.name not in (*typed, *samples)]:
        summary = f"Took {listed(guessed)}, which the module runs on. `dtype` in `inputs` gives another type."
        context.findings.record(
            Edit.inferred("declared_shape", summary, f"The types are tried in the order {listed(_TYPES)}.")
        )
    return Arguments(model, specs, examples)


def _shape(asked: list[Dimension] | None, sample: Array | None) -> list[Dimension] | None:
    """Samples fix every size but the first, which counts examples."""
    return asked if asked is not None or sample is None else [BATCH, *sample.shape[1:]][: sample.ndim]


def _as_called(
    module: torch.nn.Module, names: list[str], parameters: Mapping[str, inspect.Parameter], *, is_by_name: bool
) -> EagerModel:
    leading = [name for name, each in parameters.items() if each.kind in _POSITIONAL]
    is_in_order = names == leading[: len(names)] or not (
        is_by_name or (not leading and _takes_keywords_alone(parameters))
    )

    def call(module: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
        return module(*(tensors[name] for name in names)) if is_in_order else module(**tensors)

    return EagerModel(module, call, is_in_order)


def _takes_keywords_alone(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return all(each.kind is not each.VAR_POSITIONAL for each in parameters.values())


def _about_the_call(
    names: list[str], parameters: Mapping[str, inspect.Parameter], *, is_by_name: bool
) -> Iterator[Edit]:
    own = [name for name, each in parameters.items() if each.kind not in _VARIADIC]
    if own and not is_by_name:
        pairs = listed(f"{new} for {old}" for new, old in zip(names, own, strict=False))
        yield Edit.asked(
            "renamed", f"Matched the inputs to the arguments of forward() by position: {pairs}.", "inputs", names
        )
    if left := [name for name in own if name not in names] if is_by_name else own[len(names) :]:
        settings = listed(f"{name}={parameters[name].default!r:.40}" for name in left)
        summary = (
            f"Left {settings}, as forward() has it by default. To make a tensor argument an input, name it in `inputs`."
        )
        yield Edit.inferred("constant", summary, "A call with only the given inputs uses the same defaults.", left)


def _likely_types(sample: Array | None) -> list[str]:
    """NumPy makes float64 where nobody asks for it, and a model seldom means that."""
    if sample is None or sample.dtype.name not in _FEEDABLE:
        return list(_TYPES)
    own = ["float32"] * (sample.dtype.name == "float64") + [sample.dtype.name]
    return list(dict.fromkeys([*own, "float32" if sample.dtype.kind == "f" else "int64", "float32"]))


def _first_run(
    model: EagerModel, shapes: dict[str, list[Dimension]], choices: list[list[str]], samples: Tensors
) -> tuple[list[TensorSpec], list[Tensors]]:
    refusal = None
    for types in itertools.islice(itertools.product(*choices), _MOST_TYPINGS):
        specs = [
            TensorSpec(name=name, dtype=dtype, shape=shapes[name]) for name, dtype in zip(shapes, types, strict=True)
        ]
        taken: list[Tensors] = []
        for batches in ((2, 3), (1, 1)):  # An exporter takes a size of 1 for broadcasting.
            for size in _sizes(specs, samples):
                try:
                    model.run(feed := _example(specs, batches[len(taken)], size, samples))
                except RunError as error:
                    refusal = refusal or error
                    continue
                if len(taken := [*taken, feed]) == len(batches):
                    return specs, taken
            if taken:
                return specs, taken * 2
        if samples.keys() == shapes.keys() and model.takes(
            whole := {spec.name: samples[spec.name].astype(spec.dtype) for spec in specs}
        ):
            return [spec.model_copy(update={"shape": list(whole[spec.name].shape)}) for spec in specs], [whole, whole]
    described = listed(f"{name} {shape}" for name, shape in shapes.items())
    message = f"The model does not run on {described}: {refusal}"
    raise ModelkilnError("invalid_options", message, "Correct the `shape` or `dtype` in `inputs`.") from refusal


def _sizes(specs: list[TensorSpec], samples: Tensors) -> list[int | None]:
    """What to make the free sizes. None keeps those of the samples."""
    counts = [sum(not isinstance(size, int) for size in (spec.shape or [])[1:]) for spec in specs]
    most = max(counts) + any(
        isinstance(size, str) and size != BATCH for spec in specs for size in (spec.shape or [])[:1]
    )
    return [*[None] * bool(samples), *(size for size in _SIZES if size**most < 2**20)] if most else [None, None]


def _example(specs: list[TensorSpec], batch: int, size: int | None, samples: Tensors) -> Tensors:
    random, feed = np.random.default_rng(0), {}
    for spec in specs:
        shape, sample = spec.shape or [], samples.get(spec.name)
        sample = sample if sample is not None and sample.ndim == len(shape) else None
        free = [size or (sample.shape[axis] if sample is not None else _SIZES[0]) for axis in range(len(shape))]
        at = shape.index(BATCH) if BATCH in shape else 0
        sizes = [
            each if isinstance(each, int) else batch if axis == at else free[axis] for axis, each in enumerate(shape)
        ]
        drawn = random.random(sizes) if spec.dtype.startswith("float") else np.ones(sizes)
        feed[spec.name] = np.asarray(drawn if sample is None else tiled(sample, sizes), spec.dtype)
    return feed
