"""TensorFlow graphs for detection, speech, recommendation and forecasting, with the losses that those fields use."""

import numpy as np
import tensorflow as tf

from tests.conversion.graphs import (
    batch_norm,
    constant,
    conv,
    cross_entropy,
    dense,
    network,
    placeholder,
    train_on,
    v1,
    variable,
)
from tests.probes.graph_uploads import Usage, X, Z, exported, graph, rows, squared_error
from tests.probes.probe import probe
from tests.support import noise


@probe
@graph
def flow_against_a_resized_target():
    """A dense regression, whose target is resized to the prediction's shape and masked."""
    x, target = placeholder(None, None, None, 2, name="x"), placeholder(None, None, None, 3, name="target")
    flow = conv(tf.nn.relu(conv(x, 3, "first")), 2, "flow") * 20
    small = tf.image.resize(target, tf.shape(flow)[1:3])
    train_on(tf.reduce_sum(tf.norm(flow - small[..., :2], axis=3) * small[..., 2]))
    return Usage([{x: noise(1, 3, 5, 2)}], [flow])


@probe
@graph
def boxes_and_classes_of_anchors():
    """A detector with a smooth L1 loss on the positive anchors, and decoded boxes that nothing uses."""
    x, wanted, labels = rows(), rows("boxes"), placeholder(None, dtype=tf.int64, name="labels")
    offsets, logits = dense(x, 4, "offsets"), dense(x, 3, "classes")
    error = tf.abs(tf.boolean_mask(offsets - wanted, labels > 0))
    train_on(tf.reduce_sum(tf.where(error < 1, 0.5 * error**2, error - 0.5)) + cross_entropy(logits, labels))
    boxes = tf.concat([offsets[:, :2] * 0.1 + 0.5, tf.exp(offsets[:, 2:] * 0.2)], 1)
    return Usage([{x: X}], [boxes, tf.nn.softmax(logits)])


@probe
@graph
def speech_under_a_ctc_loss():
    """Time-major logits under a CTC loss with sparse labels and lengths."""
    x, lengths = placeholder(None, None, 4, name="x"), placeholder(None, dtype=tf.int32, name="lengths")
    logits = tf.transpose(x @ variable("kernel", 4, 5), [1, 0, 2], name="logits")
    train_on(tf.reduce_mean(v1.nn.ctc_loss(v1.sparse_placeholder(tf.int32, [None, None]), logits, lengths)))
    return Usage([{x: noise(2, 7, 4)}, {x: noise(1, 1, 4)}], [logits])


@probe
@graph
def ranking_of_a_positive_over_a_negative():
    """A pairwise ranking loss, beside the scores of all items for a user."""
    user, liked, other = (placeholder(None, dtype=tf.int32, name=name) for name in ("user", "liked", "other"))
    taste, items = tf.gather(variable("users", 7, 3), user), variable("items", 9, 3)
    gap = tf.reduce_sum(taste * (tf.gather(items, liked) - tf.gather(items, other)), 1)
    train_on(-tf.reduce_mean(tf.math.log_sigmoid(gap)))
    return Usage([{user: [0, 6, 6]}], [tf.matmul(taste, items, transpose_b=True)])


@probe
@graph
def forecast_scaled_by_its_own_history():
    """A forecast that is normalised by each series' mean and spread, and scaled back."""
    x = placeholder(None, 6, name="x")
    mean, variance = tf.nn.moments(x, [1], keepdims=True)
    y = dense((x - mean) / tf.sqrt(variance + 1e-5), 2, "head") * tf.sqrt(variance + 1e-5) + mean
    train_on(squared_error(y))
    return Usage([{x: noise(3, 6) * 30 + 500}, {x: np.full((1, 6), 8)}], [y])


@probe
@graph
def dice_loss_on_a_mask():
    """A loss that only multiplies and sums."""
    x, truth = rows(), rows("truth", 3)
    y = tf.sigmoid(network(x))
    train_on(1 - 2 * tf.reduce_sum(y * truth) / (tf.reduce_sum(y) + tf.reduce_sum(truth)))
    return Usage([{x: X}], [y])


@probe
@graph
def mixed_examples_under_a_default():
    """Mixup by a share whose default leaves the examples as they are."""
    x, share = rows(), v1.placeholder_with_default(1.0, [], "share")
    logits = network(share * x + (1 - share) * tf.reverse(x, [0]))
    train_on(cross_entropy(logits))
    return Usage([{x: X}, {x: X[:1]}], [tf.nn.softmax(logits)])


@probe
@graph(modern=True)
def gradients_gathered_over_several_batches():
    """Training that adds gradients up in variables, with a fused batch norm under a flag."""
    x, training = placeholder(None, 3, 3, 2, name="x"), placeholder(dtype=tf.bool, name="flag")
    hidden, _ = batch_norm(conv(x, 4, "first"), training, fused=True, update="in place")
    logits = dense(tf.reduce_mean(hidden, [1, 2]), 3, "head")
    for number, gradient in enumerate(tf.gradients(cross_entropy(logits), v1.trainable_variables())):
        v1.get_variable(f"sum{number}", initializer=tf.zeros(gradient.shape), trainable=False).assign_add(gradient)
    feed = {x: noise(2, 3, 3, 2)}
    return Usage([feed], [logits], {training: False}, (logits, feed | {training: True}))


@probe
@graph
def graph_convolution_on_a_fed_adjacency():
    """An input that is square in the nodes, with a loss under a mask of the training nodes."""
    x, links, chosen = rows(), placeholder(None, None, name="links"), placeholder(None, name="train_mask")
    logits = links @ dense(tf.nn.relu(links @ dense(x, 5, "first")), 3, "second")
    train_on(tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(rows("labels", 3), logits) * chosen))
    return Usage([{x: X, links: noise(5, 5)}, {x: Z[:1], links: [[0]]}], [tf.nn.softmax(logits)])


@probe
def suppression_with_no_box_above_the_threshold(folder):
    """Boxes that are flipped or have no area, padded to a fixed count, with none left too."""

    def detect(boxes, scores):
        kept = tf.gather(boxes, tf.image.non_max_suppression(boxes, scores, 4, 0.5, 0.3))
        return {"kept": tf.pad(kept, [[0, 4 - tf.shape(kept)[0]], [0, 0]]), "count": tf.shape(kept)[0]}

    boxes = [[0, 0, 1, 1], [1, 1, 0.1, 0], [0.5, 0.5, 0.5, 0.5], [2, 2, 3, 3.0]]
    feeds = (boxes, [0.9, 0.8, 0.7, 0.3]), (boxes, [0.1] * 4)
    return exported(folder, detect, {"boxes": [None, 4], "scores": [None]}, *feeds)


@probe
def causal_attention_with_a_cache(folder):
    """Queries and keys of different lengths under a band, with a cache that may be empty."""

    def attend(x, cache):
        keys = tf.concat([cache, x], 1)
        scores = tf.matmul(x, keys, transpose_b=True)
        seen = tf.linalg.band_part(tf.ones_like(scores[0]), -1, tf.shape(cache)[1])
        return {"y": tf.nn.softmax(scores - 1e9 * (1 - seen)) @ keys, "keys": keys}

    feeds = [(noise(2, new, 4), noise(2, old, 4, seed=1)) for new, old in ((3, 2), (1, 5), (3, 0))]
    return exported(folder, attend, {"x": [None, None, 4], "cache": [None, None, 4]}, *feeds)


@probe
def picture_fitted_into_a_square(folder):
    """A picture of bytes that is resized with padding, from shapes that are thin or already square."""

    def fit(image):
        square = tf.image.resize_with_pad(tf.image.convert_image_dtype(image, tf.float32), 8, 8)
        return {"y": tf.nn.conv2d(square, constant(3, 3, 3, 2), 2, "SAME")}

    sizes = ((8, 8), (3, 17), (23, 5), (1, 1), (49, 7))
    feeds = ([np.random.default_rng(0).integers(0, 256, (1, *size, 3), np.uint8)] for size in sizes)
    return exported(folder, fit, {"image": [None, None, None, 3]}, *feeds)
