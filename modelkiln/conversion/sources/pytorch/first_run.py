"""Complete a program's inputs from the options, and find sizes and types that it runs on."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.contract.options import InputOption, Options
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.input_shapes import asked_inputs, normal_dtype
from modelkiln.conversion.core.tensors import BATCH, Tensors
from modelkiln.conversion.sources.pytorch.analysis.input_facts import offset_inputs
from modelkiln.conversion.sources.pytorch.analysis.input_types import guess_types
from modelkiln.conversion.sources.pytorch.program import Program, dtype_name, named_results

_EXAMPLE_SIZES = (32, 64, 224, 12, 512)
_SOUND_LENGTH = 16000  # A short sound may be less than one frame.
_MOST_TYPINGS = 64
_EXAMPLE_BATCHES = (2, 1)  # An exporter takes a size of 1 for broadcasting, so that comes second.
_ZEROED_TYPES = ((), ("bool",), ("bool", "int32", "int64"))  # Examples are ones, unless that makes all steps padding.


def run_program(program: Program, tensors: Sequence[torch.Tensor]) -> Tensors:
    """Call it from the state that it was saved with."""
    program.memory.restore()
    return step_program(program, tensors)


def step_program(program: Program, tensors: Sequence[torch.Tensor]) -> Tensors:
    """Call it from the state that the last call has left."""
    try:
        with torch.no_grad():
            return named_results(program.call(tensors))
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError, torch.jit.Error) as error:
        lines = str(error).split("\n\nWhile executing")[0].strip().splitlines()
        raise RunError(gist(Exception(lines[-1] if lines else error))) from error


def with_what_was_asked(inputs: list[TensorSpec], options: Options) -> list[TensorSpec]:
    """The inputs, completed from the options. Names are often accidents of the code, so they may go by position."""
    names = {spec.name for spec in inputs}
    if len(options.inputs) == len(inputs) and names.isdisjoint(entry.name for entry in options.inputs):
        inputs = [
            spec.model_copy(update={"name": entry.name}) for spec, entry in zip(inputs, options.inputs, strict=True)
        ]
    asked = asked_inputs(inputs, options)
    inputs = [_completed(spec, asked[spec.name]) if spec.name in asked else spec for spec in inputs]
    if lacking := [spec.name for spec in inputs if spec.shape is None]:
        example = ", ".join(f'{{"name": "{name}", "shape": ["batch", 3, 224, 224]}}' for name in lacking)
        raise ModelkilnError(
            "needs_options",
            f"A scripted module does not say what shape {listed(lacking)} has.",
            f'Give it, with a `dtype` unless that is float32, int64 or bool: {{"inputs": [{example}]}}.',
        )
    return inputs


def input_edits(
    program: Program, inputs: list[TensorSpec], examples: list[torch.Tensor], options: Options
) -> Iterator[Edit]:
    """What was made of the file's inputs, beyond what it and the options say."""
    pairs = list(zip(program.inputs, inputs, strict=True))
    typed = {entry.name for entry in options.inputs if entry.dtype}
    if renamed := [f"{new.name} for {old.name}" for old, new in pairs if old.name != new.name]:
        summary = f"Matched `inputs` to the arguments of forward() by position: {listed(renamed)}."
        yield Edit.asked("renamed", summary, "inputs", [spec.name for spec in inputs])
    if open_types := [new for old, new in pairs if not old.dtype and new.name not in typed]:
        summary = (
            f"Took {listed(f'{spec.name} to be {spec.dtype}' for spec in open_types)}, which the module runs on. "
            "`dtype` in `inputs` gives another type."
        )
        evidence = "The file holds no types. Indices are tried as int64 first, masks as bool, and the rest as float32."
        yield Edit.inferred("declared_shape", summary, evidence, [spec.name for spec in open_types])
        for at, (spec, guess) in enumerate(zip(inputs, guess_types(program.dataflow()), strict=True)):
            is_open = guess.doubt and spec in open_types and spec.dtype == guess.dtypes[0]
            if is_open and _runs_as(program, examples, at, guess.dtypes[1]):
                summary = f"Took {spec.name} to be {spec.dtype}, though {guess.doubt}. Give its `dtype` in `inputs`."
                yield Edit.assumed("declared_shape", summary, "The file holds no types.", [spec.name])


def _runs_as(program: Program, examples: list[torch.Tensor], position: int, dtype: str) -> bool:
    """Whether it also runs with one input of another type."""
    changed = [each.clone() for each in examples]
    changed[position] = changed[position].to(getattr(torch, dtype))
    try:
        run_program(program, changed)
    except RunError:
        return False
    return True


def _completed(spec: TensorSpec, asked: InputOption) -> TensorSpec:
    shape = asked.shape if spec.shape is None else spec.shape
    return TensorSpec(name=spec.name, dtype=spec.dtype or normal_dtype(asked.dtype or ""), shape=shape)


def first_run(program: Program, inputs: list[TensorSpec]) -> tuple[list[TensorSpec], list[torch.Tensor], Tensors]:
    """Find types and sizes that the program takes. Only running it shows what it returns."""
    refusal = None
    for typed, examples in _attempts(program, inputs):
        try:
            return typed, examples, run_program(program, [example.clone() for example in examples])
        except RunError as error:
            refusal = refusal or error
    shapes = listed(f"{spec.name} {spec.shape}" for spec in inputs)
    raise ModelkilnError(
        "invalid_options",
        f"The model does not run on {shapes}: {refusal}",
        "Correct the `shape` or `dtype` in `inputs`.",
    )


def _attempts(program: Program, inputs: list[TensorSpec]) -> Iterator[tuple[list[TensorSpec], list[torch.Tensor]]]:
    offsets = offset_inputs(program.dataflow(), [spec.name for spec in inputs])
    for zeroed, typed in itertools.product(_ZEROED_TYPES, _typings(program, inputs)):
        if zeroed and not any(spec.dtype in zeroed for spec in typed):
            continue
        for batch, size in itertools.product(_EXAMPLE_BATCHES, _example_sizes(typed)):
            examples = {spec.name: _example(spec, batch, size, spec.dtype not in zeroed) for spec in typed}
            for name, divided in offsets.items():  # The last offset may have to be the end.
                examples[name].zero_().view(-1)[1:] = examples[divided].numel()
            yield typed, list(examples.values())
            if all(isinstance(entry, int) for spec in typed for entry in spec.shape or ()):
                break
    if example := authors_example(program, inputs):
        yield inputs, example


def _example_sizes(inputs: list[TensorSpec]) -> tuple[int, ...]:
    shapes = (spec.shape or [] for spec in inputs)
    may_be_sound = all(len(shape) <= 3 and sum(not isinstance(size, int) for size in shape[1:]) < 2 for shape in shapes)
    return (*_EXAMPLE_SIZES, _SOUND_LENGTH) if may_be_sound else _EXAMPLE_SIZES


def authors_example(program: Program, inputs: list[TensorSpec]) -> list[torch.Tensor] | None:
    """The inputs that the program was recorded with, if the file has them and they suit these specs."""

    def suits(spec: TensorSpec, tensor: torch.Tensor) -> bool:
        is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided
        if not is_plain or dtype_name(tensor.dtype) != spec.dtype or tensor.dim() != len(spec.shape or ()):
            return False
        return all(
            size == own for size, own in zip(spec.shape or (), tensor.shape, strict=True) if isinstance(size, int)
        )

    example = program.example or []
    return (
        [each.detach() for each in example]
        if len(example) == len(inputs) and all(map(suits, inputs, example))
        else None
    )


def _typings(program: Program, inputs: list[TensorSpec]) -> Iterator[list[TensorSpec]]:
    """The likeliest types, then those that differ from them in one input, in two, and so on."""
    guesses = zip(inputs, guess_types(program.dataflow()), strict=True)
    choices = [(spec.dtype,) if spec.dtype else guess.dtypes for spec, guess in guesses]
    others = [(at, dtype) for at, dtypes in enumerate(choices) for dtype in dtypes[1:]]
    changes = (dict(each) for count in range(len(inputs) + 1) for each in itertools.combinations(others, count))
    for change in itertools.islice(changes, _MOST_TYPINGS):
        dtypes = [change.get(at, own[0]) for at, own in enumerate(choices)]
        yield [spec.model_copy(update={"dtype": dtype}) for spec, dtype in zip(inputs, dtypes, strict=True)]


def _example(spec: TensorSpec, batch: int, size: int, value: int) -> torch.Tensor:
    dtype = getattr(torch, spec.dtype, None)
    if not isinstance(dtype, torch.dtype) or dtype == torch.bfloat16:
        message = f"{spec.name} is {spec.dtype}, which cannot be fed to both PyTorch and ONNX Runtime."
        raise ModelkilnError("invalid_options", message, "Use float32, float16, int64, int32, uint8 or bool.")
    shape = spec.shape or []
    sizes = [
        entry if isinstance(entry, int) else batch if entry == BATCH or (axis == 0 and BATCH not in shape) else size
        for axis, entry in enumerate(shape)
    ]
    return torch.full(sizes, int(value), dtype=dtype)
