"""Non-maximum suppression, and the operators that end detectors with it."""

from typing import NamedTuple

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Operand, Site, repairs

_NOT_KEPT = np.float32(-np.inf)  # No such score passes a threshold.
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


class _Limits(NamedTuple):
    """The inputs of ONNX's NonMaxSuppression that follow the boxes and the scores."""

    per_class: Operand
    overlap: Operand
    score: Operand


class _Detections(NamedTuple):
    """Each image's best detections, padded with zeros."""

    boxes: str
    scores: str
    places: str  # The class times the number of boxes, plus the box.
    is_valid: str


@repairs("NonMaxSuppressionV5")
def suppression(site: Site) -> None:
    """Convert non-maximum suppression. tf2onnx ignores the sigma that makes suppression soft."""
    _refuse_soft_suppression(site)
    site.as_stock()


def _refuse_soft_suppression(site: Site) -> None:
    if site.operator.endswith("V5") and site.required_constant(site.inputs[5]) != 0:
        raise ValueError("ONNX has no soft non-maximum suppression")


@repairs("TFL_NON_MAX_SUPPRESSION_V4", "TFL_NON_MAX_SUPPRESSION_V5")
def suppression_in_tflite(site: Site) -> None:
    """Convert TFLite's suppression, which always pads, and also drops a box whose overlap equals the threshold."""
    _refuse_soft_suppression(site)
    op, (boxes, scores, most, overlap, least) = site.op, site.inputs[:5]
    most = op("Reshape", site.cast(most, np.int64), np.array([1]))
    # At a threshold of 0, the first box suppresses all others.
    per_class = op("Where", op("Greater", overlap, _ZERO), most, op("Sign", most))
    limits = _Limits(per_class, op("Mul", overlap, np.nextafter(_ONE, _ZERO)), least)
    boxes, scores = site.with_axes("Unsqueeze", boxes, [0]), site.with_axes("Unsqueeze", scores, [0, 2])
    found = _detect(site, boxes, scores, limits, most, is_shared=True)
    _, best, places, is_valid = (site.with_axes("Squeeze", each, [0]) for each in found)
    count = site.with_axes("ReduceSum", site.cast(is_valid, np.int32), [0], keepdims=0)
    site.becomes(site.cast(places, np.int32), *([best] if site.operator.endswith("V5") else []), count)


@repairs("CombinedNonMaxSuppression")
def combined(site: Site) -> None:
    """Convert suppression within each class, followed by a ranking of all classes.

    tf2onnx ranks its padding of zeros above negative scores, and refuses boxes that differ between classes.
    """
    op, (boxes, scores, per_class, in_all, overlap, least) = site.op, site.inputs
    per_class, in_all = (op("Reshape", site.cast(count, np.int64), np.array([1])) for count in (per_class, in_all))
    if site.attribute("pad_per_class"):
        most = op("Mul", per_class, _size(site, scores, 2))
        in_all = op("Where", op("Less", most, in_all), most, in_all)
    if is_shared := (site.shape(boxes) or [-1] * 4)[2] == 1:
        boxes = site.with_axes("Squeeze", boxes, [2])
    else:
        for_each_class = op("Expand", boxes, op("Concat", _size(site, scores, 2), np.array([4]), axis=0))
        boxes = op("Reshape", op("Transpose", for_each_class, perm=[0, 2, 1, 3]), np.array([0, -1, 4]))
    found = _detect(site, boxes, scores, _Limits(per_class, overlap, least), in_all, is_shared=is_shared)
    site.becomes(
        op("Clip", found.boxes, _ZERO, _ONE) if site.attribute("clip_boxes", True) else found.boxes,
        found.scores,
        site.cast(op("Div", found.places, _size(site, scores, 1)), np.float32),
        site.with_axes("ReduceSum", site.cast(found.is_valid, np.int32), [1], keepdims=0),
    )


@repairs("TFL_TFLite_Detection_PostProcess")
def detection_post_process(site: Site) -> None:
    """Convert the end of a TFLite SSD.

    Its fast mode suppresses across classes, and tf2onnx within each. It also keeps a score that equals the threshold.
    """
    op, in_all = site.op, np.array([site.attribute("max_detections")])
    scores = _slice(site, site.inputs[1], -site.attribute("num_classes"), 2**31 - 1)  # Without the background.
    least = np.nextafter(np.float32(site.attribute("nms_score_threshold")), _NOT_KEPT)
    boxes, limits = _decoded_boxes(site), _Limits(in_all, np.float32(site.attribute("nms_iou_threshold")), least)
    is_regular = site.attribute("use_regular_nms", False)
    if is_regular:
        limits = limits._replace(per_class=np.array([site.attribute("detections_per_class", 100)]))
        found = _detect(site, boxes, scores, limits, in_all, is_shared=True)
        classes = op("Div", found.places, _size(site, scores, 1))
    else:
        found = _detect(site, boxes, site.with_axes("ReduceMax", scores, [2]), limits, in_all, is_shared=True)
        classes = op("GatherElements", op("ArgMax", scores, axis=2, keepdims=0), found.places, axis=1)
    lists = [found.boxes, op("Where", found.is_valid, site.cast(classes, np.float32), _ZERO), found.scores]
    rows_each = site.attribute("max_classes_per_detection")
    if rows_each > 1 and not is_regular:
        lists = _best_classes(site, found, scores)
    else:  # The regular mode has as many rows, but fills only one for each detection.
        spare = site.attribute("max_detections") * (rows_each - 1)
        lists = [_padded(site, each, 1, spare, rank) for each, rank in zip(lists, (3, 2, 2), strict=True)]
    site.becomes(*lists, site.with_axes("ReduceSum", site.cast(found.is_valid, np.float32), [1], keepdims=0))


def _best_classes(site: Site, found: _Detections, scores: str) -> list[str]:
    """Boxes, classes and scores, with a row for each of a detection's best classes."""
    op, rows_each, class_count = site.op, site.attribute("max_classes_per_detection"), site.attribute("num_classes")
    filled = min(rows_each, class_count)
    places = op("Tile", site.with_axes("Unsqueeze", found.places, [2]), np.array([1, 1, class_count]))
    own_scores = op("GatherElements", scores, places, axis=1)
    best, classes = site.graph.make_node(
        "TopK", [own_scores, op("Identity", np.array([filled]))], output_count=2
    ).output
    is_valid = site.with_axes("Unsqueeze", found.is_valid, [2])
    boxes = op("Tile", site.with_axes("Unsqueeze", found.boxes, [2]), np.array([1, 1, filled, 1]))
    lists = [boxes, *(op("Where", is_valid, each, _ZERO) for each in (site.cast(classes, np.float32), best))]
    return [
        op("Reshape", _padded(site, each, 2, rows_each - filled, len(shape) + 1), np.array(shape))
        for each, shape in zip(lists, ([0, -1, 4], [0, -1], [0, -1]), strict=True)
    ]


def _padded(site: Site, tensor: str, axis: int, count: int, rank: int) -> str:
    """The tensor with zeros after the end of one axis."""
    return site.op("Pad", tensor, count * (np.arange(2 * rank) == rank + axis)) if count else tensor


def _decoded_boxes(site: Site) -> str:
    """Corners, from each box's centre and size relative to those of its anchor."""
    op, (encoded, _, anchors) = site.op, site.inputs
    scales = np.array([site.attribute(f"{name}_scale") for name in "yxhw"], np.float32)
    shifts, log_sizes = (op("Div", _slice(site, encoded, at, at + 2), scales[at : at + 2]) for at in (0, 2))
    anchor_centres, anchor_sizes = (_slice(site, anchors, at, at + 2) for at in (0, 2))
    centres = op("Add", op("Mul", shifts, anchor_sizes), anchor_centres)
    halves = op("Mul", op("Exp", log_sizes), op("Mul", anchor_sizes, _HALF))
    return op("Concat", op("Sub", centres, halves), op("Add", centres, halves), axis=2)


def _detect(site: Site, boxes: str, scores: str, limits: _Limits, count: Operand, *, is_shared: bool) -> _Detections:
    """Suppress within each class, and rank what is left. Boxes that are not shared are listed class after class."""
    op = site.op
    kept = _kept_scores(site, boxes, op("Transpose", scores, perm=[0, 2, 1]), limits, is_shared=is_shared)
    padded = op("Pad", kept, op("Concat", np.zeros(3, np.int64), count, axis=0), _NOT_KEPT)
    ranking = site.graph.make_node("TopK", [padded, op("Identity", count)], output_count=2)
    is_valid = op("Greater", ranking.output[0], limits.score)
    places = op("Where", is_valid, ranking.output[1], np.int64(0))
    rows = site.with_axes("Unsqueeze", op("Mod", places, _size(site, boxes, 1)), [2])
    chosen = op("GatherElements", boxes, op("Concat", *[rows] * 4, axis=2), axis=1)
    return _Detections(
        op("Where", site.with_axes("Unsqueeze", is_valid, [2]), chosen, _ZERO),
        op("Where", is_valid, ranking.output[0], _ZERO),
        places,
        is_valid,
    )


def _kept_scores(site: Site, boxes: str, scores: str, limits: _Limits, *, is_shared: bool) -> str:
    """Each image's scores in one row, class after class, with `_NOT_KEPT` for the boxes that are not selected."""
    op, batch = site.op, _size(site, scores, 0)
    if not is_shared:  # ONNX shares an image's boxes among its classes, so each class counts as an image.
        scores = site.with_axes("Unsqueeze", op("Flatten", scores, axis=2), [1])
        boxes = op("Reshape", boxes, op("Concat", _size(site, scores, 0), np.array([-1, 4]), axis=0))
    selected = op("NonMaxSuppression", boxes, scores, *limits)
    kept = op("ScatterND", op("Expand", _NOT_KEPT, op("Shape", scores)), selected, op("GatherND", scores, selected))
    return op("Reshape", kept, op("Concat", batch, np.array([-1]), axis=0))


def _size(site: Site, tensor: str, axis: int) -> str:
    return site.op("Gather", site.op("Shape", tensor), np.array([axis]))


def _slice(site: Site, tensor: str, start: int, end: int) -> str:
    """A part of the last axis."""
    return site.op("Slice", tensor, np.array([start]), np.array([end]), np.array([-1]))
