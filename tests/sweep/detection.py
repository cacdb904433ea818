"""Non-maximum suppression where it pads its result, keeps nothing, or meets a threshold exactly."""

from functools import partial

import numpy as np
import tensorflow as tf

from tests.sweep.case import Input, case, real


def _boxes(*shape):
    """Boxes that often overlap, reach beyond the image and have their corners either way round."""
    return real(*shape, 4, within=(-0.2, 1.2))


def _scores(*shape):
    """Scores without ties. The first image has none above zero, and in some feeds no image has."""

    def make(random, sizes):
        scores = random.uniform(-3, 3, sizes)
        scores[: None if sizes[1] % 2 else 1] -= 3
        return scores

    return Input(shape, make=make)


def _combined(boxes, scores, per_class=3, in_all=7, **settings):
    return list(tf.image.combined_non_max_suppression(boxes, scores, per_class, in_all, 0.3, **settings))


def combined():
    shared, own, scores = _boxes(-3, -12, 1), _boxes(-3, -12, 4), _scores(-3, -12, 4)
    settings = {
        "negative-scores": {},
        "threshold": {"score_threshold": 0.5},
        "unclipped": {"score_threshold": -1.0, "clip_boxes": False},
        # TensorFlow ranks its own placeholders, whose score is -1, above boxes with lower scores.
        "more-than-there-are": {"per_class": 40, "in_all": 100, "score_threshold": -1.0},
        "padded-per-class": {"in_all": 50, "pad_per_class": True, "score_threshold": 0.0},
    }
    for name, each in settings.items():
        # If every box is kept, so are those that generated inputs pad with zeros, and their scores tie.
        setting = partial(case, needs_samples="per_class" in each)
        yield setting(f"combined-nms-{name}", partial(_combined, **each), shared, scores)
        yield setting(f"combined-nms-by-class-{name}", partial(_combined, **each), own, scores)
    yield case("combined-nms-one-class", partial(_combined, score_threshold=0.0), shared, _scores(-3, -12, 1))
    yield case("combined-nms-opset11", _combined, shared, scores, options={"opset": 11})


def single():
    boxes, scores = _boxes(12), real(12, within=(-1, 1))
    padded = partial(tf.raw_ops.NonMaxSuppressionV4, max_output_size=6, iou_threshold=0.3, pad_to_max_output_size=True)
    for name, least in {"some": 0.5, "nothing": 1.0}.items():
        yield case(
            f"nms-padded-{name}", lambda b, s, t=least: padded(boxes=b, scores=s, score_threshold=t), boxes, scores
        )
    of_nothing = partial(tf.image.non_max_suppression_with_scores, max_output_size=6, score_threshold=1.0)
    yield case("nms-with-scores-of-nothing", of_nothing, boxes, scores)
    # Each box covers exactly half of the one before it.
    halves = Input((6, 4), make=lambda _random, _sizes: [[0, 0, 1, width] for width in 0.5 ** np.arange(6)])
    up_to_six = partial(tf.image.non_max_suppression, max_output_size=6)
    yield case("nms-at-the-threshold", partial(up_to_six, iou_threshold=0.5), halves, real(6, within=(0, 1)))
    yield case("nms-without-any-overlap", partial(up_to_six, iou_threshold=0.0), boxes, scores)


CASES = [*combined(), *single()]
