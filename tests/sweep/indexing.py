"""Slicing, gathering, scattering and reshaping."""

import numpy as np
import tensorflow as tf

from tests.sweep.case import Input, case, real, weights, whole

X = real(-3, -7, 6)
IDS = whole(-3, 4, within=(0, 5))
BOXES = Input((12, 4), make=lambda random, shape: np.sort(random.random((12, 2, 2)), axis=1).reshape(shape))

SLICES = {
    "ranges": np.s_[:, 1:-1, 2:],
    "steps": np.s_[:, ::2, 1::3],
    "reversed": np.s_[:, ::-1],
    "reversed-range": np.s_[:, -2:0:-2],
    "reversed-from": np.s_[:, 3::-1],
    "reversed-to": np.s_[:, :1:-1],
    "last": np.s_[:, -1],
    "last-two-axes": np.s_[:, -2, -1],
    "ellipsis": np.s_[..., 1],
    "new-axes": np.s_[:, None, ..., None],
    "new-axis-and-index": np.s_[:, None, 2, 1:4],
    "ellipsis-then-new-axis": np.s_[..., None, :2],
    "past-the-end": np.s_[:, -100:100],
}

CASES = [
    *(case(f"slice-{name}", lambda x, where=where: x[where], X) for name, where in SLICES.items()),
    case("slice-by-shape", lambda x: [x[:, : tf.shape(x)[1] // 2], x[:, tf.shape(x)[1] - 1]], X),
    case("slice-reversed-by-shape", lambda x: x[:, tf.shape(x)[1] - 2 :: -1], X),
    case("slice-at-computed-last", lambda x: x[:, tf.shape(x)[0] * 0 - 1], X),
    case("slice-to-the-end", lambda x: tf.slice(x, [0, 2, 1], [-1, -1, 3]), X),
    case("gather-rows", lambda ids: tf.gather(weights(6, 3), ids), IDS),
    case("gather-columns", lambda x: tf.gather(x, [[5, 0], [1, 1]], axis=-1), X),
    case("gather-by-batch", lambda x, ids: tf.gather(x, ids, batch_dims=1), real(-3, 6, 2), IDS),
    case("gather-by-batch-on-later-axis", lambda x, ids: tf.gather(x, ids, axis=2, batch_dims=1), real(-3, 2, 6), IDS),
    case("gather-nd", lambda ids: tf.gather_nd(weights(6, 6, 2), ids), whole(-3, 2, within=(0, 5))),
    case("gather-nd-by-batch", lambda x, ids: tf.gather_nd(x, ids[..., None], batch_dims=1), real(-3, 6, 2), IDS),
    case("one-hot", lambda ids: tf.one_hot(ids, 6), IDS),
    case("one-hot-out-of-range", lambda ids: tf.one_hot(ids, 4), whole(-3, 9, within=(-3, 6))),
    case("one-hot-on-first-axis", lambda ids: tf.one_hot(ids, 6, 5, -1, axis=1), IDS),
    case("scatter-nd-with-repeats", lambda x: tf.scatter_nd([[1], [3], [1]], x, [5, 4]), real(3, 4)),
    case("scatter-update", lambda x: tf.tensor_scatter_nd_update(x, [[0, 1], [2, 2]], [9.0, 8.0]), real(3, 4)),
    case("scatter-add", lambda x: tf.tensor_scatter_nd_add(x, [[0, 1], [0, 1]], [9.0, 8.0]), real(3, 4)),
    case("boolean-mask", lambda x: tf.boolean_mask(x, x[..., 0] > 0), X),
    case("where-indices", lambda x: tf.where(x > 0.5), X),
    case(
        "sequence-mask",
        lambda n: [tf.sequence_mask(n, 6), tf.sequence_mask(n, dtype=tf.float32)],
        whole(-4, within=(0, 6)),
    ),
    case("reverse", lambda x: tf.reverse(x, [1, -1]), X),
    case("reverse-sequence", lambda x, n: tf.reverse_sequence(x, n, 1, 0), X, whole(-3, within=(0, 7))),
    case("roll", lambda x: tf.roll(x, [-2, 1], [1, 2]), X),
    case("roll-past-the-end", lambda x: tf.roll(x, 8, 2), X),
    case("tile", lambda x: tf.tile(x, [1, 2, 3]), X),
    case("repeat", lambda x: tf.repeat(x, 2, axis=1), X),
    case("split", lambda x: [*tf.split(x, 3, -1), *tf.split(x, [1, -1, 2], 2)], X),
    case("split-opset18", lambda x: tf.split(x, 3, -1), X, options={"opset": 18}),
    case("stack-unstack", lambda x: tf.stack(tf.unstack(x, axis=-1)[::2], -2), X),
    case("concat", lambda x: tf.concat([x, x[:, :0], -x], -2), X),
    case("squeeze", lambda x: [tf.squeeze(x[:, :1], 1), tf.squeeze(tf.expand_dims(x, -1), -1)], X),
    case("reshape", lambda x: [tf.reshape(x, [tf.shape(x)[0], -1]), tf.reshape(x, [-1, 2, 3])], X),
    case("reshape-to-empty", lambda x: tf.concat([x, tf.reshape(x[:, :0], [tf.shape(x)[0], 0, 6])], 1), X),
    case("transpose", lambda x: [tf.transpose(x), tf.transpose(x, [0, 2, 1])], X),
    case("broadcast", lambda x: tf.broadcast_to(x[:, :1], tf.shape(x)) + tf.fill(tf.shape(x), 2.0), X),
    case("range", lambda x: x[0, :, 0] + tf.cast(tf.range(tf.shape(x)[1], 0, -1), tf.float32), X),
    case("linspace", lambda x: x[0, :, 0] + tf.linspace(-1.0, 1.0, tf.shape(x)[1]), X),
    case("meshgrid", lambda x: tf.meshgrid(x[0, :, 0], x[0, 0]), X),
    case("shape-facts", lambda x: [tf.shape(x), tf.size(x), tf.rank(x) + tf.shape(x)[0]], X),
    case("unique", lambda ids: tf.unique(tf.reshape(ids, [-1])), IDS),
    case("searchsorted", lambda x: tf.searchsorted(tf.sort(x), x[:, :2], side="right"), real(-3, 6)),
    case("bucketize", lambda x: tf.raw_ops.Bucketize(input=x, boundaries=[-1, 0.5, 3]), X),
    case("unknown-rank", lambda x: tf.squeeze(x) * 2, real(-3, 1, -5), needs_samples=True),
    case("nms", lambda boxes, scores: tf.image.non_max_suppression(boxes, scores, 5, 0.3), BOXES, real(12)),
    case(
        "nms-with-threshold",
        lambda boxes, scores: tf.image.non_max_suppression(boxes, scores, 9, 0.3, 0.5),
        BOXES,
        real(12),
    ),
    case("nms-of-one", lambda boxes, scores: tf.image.non_max_suppression(boxes, scores, 1, 0.3), BOXES, real(12)),
    case(
        "soft-nms",
        lambda b, s: tf.image.non_max_suppression_with_scores(b, s, 5, 0.3, 0.0, 0.5),
        BOXES,
        real(12),
        refused="NonMaxSuppressionV5",
    ),
]
