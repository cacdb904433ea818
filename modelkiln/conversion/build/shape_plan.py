"""Choose the shapes of the result's inputs, from the original's signature and the caller's options."""

import re
from collections.abc import Sequence
from dataclasses import replace

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import InputOption, Options
from modelkiln.contract.report import Dimension, TensorSpec
from modelkiln.conversion.core.input_shapes import InputShapes, asked_inputs, batch_axis, cannot_become, normal_dtype
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.state import State
from modelkiln.conversion.core.tensors import BATCH


def plan_shapes(signature: Signature, options: Options) -> tuple[InputShapes, bool]:
    """The shapes to try for, and whether the caller insists on a change of batch in them."""
    shapes, insisted = _Planner(signature, options).plan()
    saved_sizes = {
        size: saved
        for name, saved_shape in signature.saved_shapes.items()
        for size, saved in zip(shapes.shapes[name], saved_shape, strict=True)
        if isinstance(size, str) and size != BATCH and isinstance(saved, int)
    }
    if mask := signature.history_mask:  # In a first call it is as long as the other inputs, whatever it is called.
        length = next(shape[-1] for name, shape in shapes.shapes.items() if name != mask)
        shapes = replace(shapes, shapes=shapes.shapes | {mask: [*shapes.shapes[mask][:-1], length]})
    state = [_with_the_planned_batch(piece, shapes, signature) for piece in signature.state]
    return replace(shapes, saved_sizes=saved_sizes, state=state, history_mask=signature.history_mask), insisted


def _with_the_planned_batch(piece: State, shapes: InputShapes, signature: Signature) -> State:
    """A piece of state with rows for the result's batch. Validation shows whether each row is a stream of its own."""
    axis = piece.batch_axis
    if shapes.own_batch:
        has_rows = len(piece.shape) > 1 and piece.shape[axis] == shapes.own_batch
        if has_rows and (piece.initial == piece.initial.take([0], axis)).all():  # Else a new row has no first value.
            return replace(piece, shape=[*piece.shape[:axis], BATCH, *piece.shape[axis + 1 :]])
        return piece
    if shapes.batched or BATCH not in piece.shape:
        return piece
    leader = next(spec for spec in signature.inputs if spec.shape)
    return piece.with_batch(shapes.shapes[leader.name][batch_axis(leader, None, signature.batch_axes)])


class _Planner:
    """Decides whether the batch stays as it is, becomes free or gets another size."""

    def __init__(self, signature: Signature, options: Options) -> None:
        inputs, asked = signature.inputs, asked_inputs(signature.inputs, options)
        self._outputs, self._dynamic_batch = signature.outputs, options.dynamic_batch
        self._axes = {spec.name: batch_axis(spec, asked.get(spec.name), signature.batch_axes) for spec in inputs}
        # The size along each input's batch axis: as the original has it, and as the caller gave it.
        self._own = {spec.name: self._along_the_batch(spec.name, spec.shape) for spec in inputs if spec.shape}
        self._asked = {name: self._along_the_batch(name, entry.shape) for name, entry in asked.items() if entry.shape}
        self._symbol = _batch_symbol(inputs, [*self._asked.values()], [*self._own.values()])
        stems = symbol_stems(signature.input_names)
        self._shapes = {
            spec.name: _merged(spec, asked.get(spec.name), self._axes[spec.name], self._symbol, stems[spec.name])
            for spec in inputs
        }

    def _along_the_batch(self, name: str, shape: Sequence[Dimension]) -> Dimension:
        return shape[min(self._axes[name], len(shape) - 1)]

    def plan(self) -> tuple[InputShapes, bool]:
        own, asked = self._own, self._asked
        changed = [
            (size, wanted)
            for name, wanted in asked.items()
            if isinstance(size := own.get(name), int) and size != wanted
        ]
        if changed:
            return self._at_another_batch(*changed[0]), True
        own_batch = self._fixed_batch()
        if self._dynamic_batch is True:
            return (self._freed(own_batch), True) if own_batch else (self._with_free_batch(), False)
        if own_batch and self._dynamic_batch == "auto" and self._may_have_rows(own_batch):
            is_pinned = any(size == own_batch for size in asked.values())
            if not is_pinned:
                return self._freed(own_batch), False
        planned = InputShapes(self._shapes, batch_symbol=self._symbol)
        # A size for one input's free batch is a size for all that share it.
        sharing = [name for name in asked if own.get(name) in (None, BATCH, self._symbol)]
        pinned = [size for name in sharing if isinstance(size := asked[name], int)]
        return InputShapes(planned.with_batch(pinned[0])) if pinned else planned, False

    def _at_another_batch(self, own_batch: int, wanted: Dimension) -> InputShapes:
        if any(size != wanted for name, size in self._asked.items() if self._own.get(name) == own_batch):
            message = "`inputs` gives different batch sizes to inputs that share one."
            raise ModelkilnError("invalid_options", message, "Give them all the same batch size.")
        new_batch = wanted if isinstance(wanted, int) and self._dynamic_batch is not True else None
        return replace(self._freed(own_batch), new_batch=new_batch, batch_symbol=self._symbol)

    def _with_free_batch(self) -> InputShapes:
        free = InputShapes(self._with_batch_in(list(self._asked)), batch_symbol=self._symbol)
        if not free.batched:
            message = f"No input has a batch to free: their shapes are {listed(map(str, self._shapes.values()))}."
            raise ModelkilnError("invalid_options", message, "Leave `dynamic_batch` out.")
        return free

    def _fixed_batch(self) -> int | None:
        """That of the input with the most dimensions, unless some input's batch is free already."""
        if not self._own or any(not isinstance(size, int) for size in self._own.values()):
            return None
        main = max(self._own, key=lambda name: len(self._shapes[name]))
        size = self._own[main]
        return size if isinstance(size, int) and len(self._shapes[main]) > 1 else None

    def _may_have_rows(self, own_batch: int) -> bool:
        shapes = [spec.shape for spec in self._outputs]
        return any(
            shape is None or any(not isinstance(size, int) or size % own_batch == 0 for size in shape)
            for shape in shapes
        )

    def _freed(self, own_batch: int) -> InputShapes:
        return InputShapes(
            self._with_batch_in([name for name, size in self._own.items() if size == own_batch]), own_batch
        )

    def _with_batch_in(self, names: list[str]) -> dict[str, list[int | str]]:
        return {
            name: [BATCH if name in names and axis == self._axes[name] else size for axis, size in enumerate(shape)]
            for name, shape in self._shapes.items()
        }


def _batch_symbol(inputs: list[TensorSpec], asked: list[Dimension], own: list[Dimension]) -> str:
    """The caller's word for the batch, else the model's own."""
    named = [BATCH] if any(BATCH in (spec.shape or ()) for spec in inputs) else own
    return next((size for size in (*asked, *named) if isinstance(size, str)), BATCH)


def symbol_stems(names: Sequence[str]) -> dict[str, str]:
    """What the symbols of each input's unnamed axes begin with. `a/b` and `a_b` must not get the same ones."""
    stems: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"\W+", "_", name.removesuffix(":0"))
        while stem in stems.values():
            stem += "_"
        stems[name] = stem
    return stems


def _merged(
    spec: TensorSpec, asked: InputOption | None, batch_at: int, batch_symbol: str, stem: str
) -> list[int | str]:
    """An input's shape as the original has it and the caller wants it, with a symbol for each free axis."""
    if asked and asked.dtype and normal_dtype(asked.dtype) != spec.dtype:
        message = f"{spec.name} is {spec.dtype}, and cannot become {asked.dtype}."
        raise ModelkilnError("invalid_options", message, "Leave `dtype` out, and cast the data before feeding it.")
    shape = asked.shape if asked and asked.shape is not None else spec.shape
    if shape is None:
        raise ModelkilnError(
            "needs_options",
            f"The files do not say what shape the input {spec.name} has.",
            "Give its shape, with -1 for a free dimension. For pictures of 28 by 28, that would be "
            f'{{"inputs": [{{"name": "{spec.name}", "shape": [-1, 28, 28]}}]}}.',
        )
    own = spec.shape if spec.shape is not None else shape
    if len(own) != len(shape):
        raise cannot_become(spec.name, own, shape, "the number of dimensions cannot change")
    is_frozen_batch = [axis == batch_at and isinstance(size, int) for axis, size in enumerate(own)]
    sizes = [size if is_frozen_batch[axis] else size or own[axis] for axis, size in enumerate(shape)]
    named = [BATCH if size == batch_symbol else size or f"{stem}_dim{axis}" for axis, size in enumerate(sizes)]
    is_one_image = len(sizes) == 3 and sizes[2] == 3 and not any(isinstance(size, int) for size in sizes[:2])
    if sizes[batch_at : batch_at + 1] == [None] and not is_one_image:
        named[batch_at] = BATCH
    return named
