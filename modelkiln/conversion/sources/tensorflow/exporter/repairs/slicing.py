"""Strided slices.

One that runs backwards from before the start is empty in TensorFlow, and has the first element in ONNX. tf2onnx also
gives an axis to an ellipsis that stands for none.
"""

import numpy as np

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


@repairs("StridedSlice")
def strided_slice(site: Site) -> None:
    """Convert a slice. Each mask has a bit for each entry of its begin, end and strides."""
    masks = {name: site.attribute(name, 0) for name in _MASKS}
    (values, begin, _, strides), op, ellipsis = site.inputs, site.op, masks["ellipsis_mask"]
    steps, shape = site.constant(strides), site.shape(values)
    if steps is None:
        site.as_stock()
        return

    def axis(entry: int, lacking: int) -> Array:
        """The entry's axis in a tensor that has none for the entries in the mask `lacking`."""
        present = [at for at in range(len(steps)) if not lacking >> at & 1]
        return np.array([present.index(entry) - len(present) * (0 < ellipsis < 1 << entry)])

    backwards = _may_start_too_early(steps, site.constant(begin), masks)
    if ellipsis and shape is not None and len(shape) == len(steps) - 1 - masks["new_axis_mask"].bit_count():
        with_an_axis = masks | {"ellipsis_mask": 0, "new_axis_mask": masks["new_axis_mask"] | ellipsis}
        place = axis(ellipsis.bit_length() - 1, masks["shrink_axis_mask"]).tolist()
        result = site.with_axes(
            "Squeeze", site.stock_op(site.operator, *site.inputs, shape=None, **with_an_axis), place
        )
    elif backwards:
        result = site.stock_op(site.operator, *site.inputs, shape=site.shape(site.node.output[0]), **masks)
    else:
        site.as_stock()
        return
    for at in backwards:
        size = op("Gather", op("Shape", values), axis(at, masks["new_axis_mask"]))
        start = op("Gather", site.cast(begin, np.int64), np.array([at]))
        most = op("Where", op("Less", op("Add", start, size), np.int64(0)), np.array([0]), size)
        result = op("Slice", result, np.array([0]), most, axis(at, masks["shrink_axis_mask"]))
    site.becomes(result)


def _may_start_too_early(steps: Array, starts: Array | None, masks: dict[str, int]) -> list[int]:
    """The entries that run backwards from a start which may lie before the first element."""
    others = masks["begin_mask"] | masks["ellipsis_mask"] | masks["new_axis_mask"] | masks["shrink_axis_mask"]
    entries = [at for at, step in enumerate(steps) if step < 0 and not others >> at & 1]
    return [at for at in entries if starts is None or starts[at] < -1]
