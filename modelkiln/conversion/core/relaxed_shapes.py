"""Sizes that the upload has fixed and the caller wants otherwise: a height, a width, a sequence's length."""

from collections.abc import Mapping

from modelkiln.contract.options import Options
from modelkiln.contract.report import Dimension, TensorSpec
from modelkiln.conversion.core.input_shapes import batch_axis


class RelaxedShapes:
    """The inputs with those sizes left open. The original is made to take them, and the trials show whether it can."""

    def __init__(self, inputs: list[TensorSpec], options: Options, batch_axes: Mapping[str, int] | None = None) -> None:
        asked = {entry.name.removesuffix(":0"): entry for entry in options.inputs}
        self.inputs: list[TensorSpec] = []
        self.saved_shapes: dict[str, list[Dimension]] = {}
        for spec in inputs:
            entry, shape = asked.get(spec.name.removesuffix(":0")), spec.shape
            if entry and entry.shape and shape and len(entry.shape) == len(shape):
                batch_at = batch_axis(spec, entry, batch_axes or {})
                shape = [
                    None if axis != batch_at and isinstance(size, int) and wanted not in (size, None) else size
                    for axis, (size, wanted) in enumerate(zip(shape, entry.shape, strict=True))
                ]
            if shape != spec.shape:
                self.saved_shapes[spec.name] = spec.shape or []
            self.inputs.append(spec.model_copy(update={"shape": shape}))
