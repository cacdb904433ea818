"""The shapes that the result's inputs get, from the original's and the caller's options."""

import re
from dataclasses import dataclass, replace

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import InputOption, Options
from modelkiln.contract.report import Dimension, TensorSpec
from modelkiln.conversion.names import match_name
from modelkiln.conversion.rewrite.shapes import BATCH

_DTYPE_ALIASES = {"float": "float32", "fp32": "float32", "half": "float16", "double": "float64", "str": "string"}


@dataclass(frozen=True)
class InputShapes:
    shapes: dict[str, list[int | str]]
    # Set where the original only takes this batch size, but `shapes` leads with BATCH.
    own_batch: int | None = None
    # The size to fix the batch at, once it is shown to be free.
    new_batch: int | None = None
    # The caller's own word for BATCH.
    batch_symbol: str = BATCH

    @property
    def batched(self) -> list[str]:
        return [name for name, shape in self.shapes.items() if shape[:1] == [BATCH]]

    def with_batch(self, size: int | str) -> dict[str, list[int | str]]:
        return {name: [size if entry == BATCH else entry for entry in shape] for name, shape in self.shapes.items()}

    def unchanged(self) -> "InputShapes":
        """The same inputs at the original's own batch size."""
        return InputShapes(self.with_batch(self.own_batch)) if self.own_batch else self


def plan_shapes(inputs: list[TensorSpec], outputs: list[TensorSpec], options: Options) -> tuple[InputShapes, bool]:
    """The shapes to try for, and whether the caller insists on a change of batch in them."""
    asked = {match_name(entry.name, [spec.name for spec in inputs], "input"): entry for entry in options.inputs}
    own = {spec.name: spec.shape[0] for spec in inputs if spec.shape}
    leading = {name: entry.shape[0] for name, entry in asked.items() if entry.shape}
    symbol = _batch_symbol(inputs, leading)
    shapes = {spec.name: _merged(spec, asked.get(spec.name), symbol) for spec in inputs}

    changed = [name for name, size in leading.items() if isinstance(own.get(name), int) and size != own[name]]
    if changed:
        own_batch, wanted = own[changed[0]], leading[changed[0]]
        assert isinstance(own_batch, int)
        if any(size != wanted for name, size in leading.items() if own.get(name) == own_batch):
            message = "`inputs` gives different batch sizes to inputs that share one."
            raise ModelkilnError("invalid_options", message, "Give them all the same first dimension.")
        new_batch = wanted if isinstance(wanted, int) and options.dynamic_batch is not True else None
        return replace(_freed(shapes, own, own_batch), new_batch=new_batch, batch_symbol=symbol), True

    own_batch = _fixed_batch(shapes, own)
    if options.dynamic_batch is True:
        if own_batch:
            return _freed(shapes, own, own_batch), True
        free = InputShapes(shapes | {name: [BATCH, *shapes[name][1:]] for name in leading}, batch_symbol=symbol)
        if not free.batched:
            message = f"No input has a batch to free: their shapes are {listed(map(str, shapes.values()))}."
            raise ModelkilnError("invalid_options", message, "Leave `dynamic_batch` out.")
        return free, False
    rows = [spec.shape[0] for spec in outputs if spec.shape and isinstance(spec.shape[0], int)]
    if own_batch and options.dynamic_batch == "auto" and not leading and not any(size % own_batch for size in rows):
        return _freed(shapes, own, own_batch), False
    planned = InputShapes(shapes, batch_symbol=symbol)
    # A size for one input's free batch is a size for all that share it.
    pinned = [size for name, size in leading.items() if isinstance(size, int) and not isinstance(own.get(name), int)]
    return InputShapes(planned.with_batch(pinned[0])) if pinned else planned, False


def _batch_symbol(inputs: list[TensorSpec], leading: dict[str, Dimension]) -> str:
    """The caller's word for the batch, else the model's own."""
    shapes = [spec.shape for spec in inputs if spec.shape]
    named = [BATCH] if any(BATCH in shape for shape in shapes) else [shape[0] for shape in shapes]
    return next((size for size in (*leading.values(), *named) if isinstance(size, str)), BATCH)


def _fixed_batch(shapes: dict[str, list[int | str]], own: dict[str, Dimension]) -> int | None:
    """The first dimension of the input with the most dimensions, unless some input's batch is free already."""
    if not own or any(not isinstance(size, int) for size in own.values()):
        return None
    main = max(own, key=lambda name: len(shapes[name]))
    size = own[main]
    return size if isinstance(size, int) and len(shapes[main]) > 1 else None


def _freed(shapes: dict[str, list[int | str]], own: dict[str, Dimension], own_batch: int) -> InputShapes:
    freed = {name: [BATCH, *shape[1:]] if own.get(name) == own_batch else shape for name, shape in shapes.items()}
    return InputShapes(freed, own_batch)


def _merged(spec: TensorSpec, asked: InputOption | None, batch_symbol: str) -> list[int | str]:
    if asked and asked.dtype and _DTYPE_ALIASES.get(asked.dtype, asked.dtype) != spec.dtype:
        message = f"{spec.name} is {spec.dtype}, and cannot become {asked.dtype}."
        raise ModelkilnError("invalid_options", message, "Leave `dtype` out, and cast the data before feeding it.")
    shape = asked.shape if asked and asked.shape is not None else spec.shape
    if shape is None:
        raise ModelkilnError(
            "needs_options",
            f"The files do not say what shape the input {spec.name} has.",
            f'Give it, with -1 for a free dimension: {{"inputs": [{{"name": "{spec.name}", "shape": [-1, 28, 28]}}]}}.',
        )
    own = spec.shape if spec.shape is not None else shape
    if len(own) != len(shape) or any(
        isinstance(a, int) and b not in (a, None) for a, b in zip(own[1:], shape[1:], strict=True)
    ):
        raise ModelkilnError(
            "invalid_options",
            f"{spec.name} has the shape {own}, and cannot become {shape}: only a batch or free size can change.",
            "Leave its shape out, or change only those.",
            suggested_options=[{"inputs": [{"name": spec.name, "shape": own}]}],
        )
    sizes = [size or own_size for size, own_size in zip(shape, [None, *own[1:]], strict=False)]
    stem = re.sub(r"\W+", "_", spec.name.removesuffix(":0"))
    named = [BATCH if size == batch_symbol else size or f"{stem}_dim{axis}" for axis, size in enumerate(sizes)]
    is_one_image = len(sizes) == 3 and sizes[2] == 3 and not any(isinstance(size, int) for size in sizes[:2])
    return [BATCH, *named[1:]] if sizes[:1] == [None] and not is_one_image else named
