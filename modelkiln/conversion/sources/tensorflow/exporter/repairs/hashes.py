"""Hash buckets and crosses of integers, written out as arithmetic.

ONNX cannot read the bytes of a string, so those of strings stay in the graph, and are refused.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.exporter.repairs.words import (
    Words,
    remainder,
    rotated_right,
    shifted_right,
    word,
    xor,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node
from modelkiln.conversion.sources.tensorflow.graph.structure.splicing import rewrite_each, source_of, splice

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F  # FarmHash's primes.
_CROSSING_FACTOR = 0xC6A4A7935BD1E995
_POWERS_OF_TEN = 10 ** np.arange(19, dtype=np.int64)
# Where the hash reads a text: so many halves of its length, and so many characters on.
_STARTS = np.array([[0, 0, 1, 2, 2, 2, 2], [0, 8, 0, -1, -4, -8, -16]], np.int64)


def spell_out_hashes(graph: Graph) -> None:
    rewrite_each(graph, ["StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong"], _spell_out_bucket)
    rewrite_each(graph, ["SparseCross"], _spell_out_cross)


def _spell_out_bucket(scope: Scope, node: Node) -> None:
    buckets, operand = node.attr["num_buckets"].i, _integers_behind(scope, node.input[0])
    if buckets == 1:
        splice(scope, node, lambda x: tf.zeros(tf.shape(x), tf.int64), [operand or (node.input[0], tf.string)])
    elif operand and node.op == "StringToHashBucketFast":
        splice(scope, node, lambda x: remainder(_fingerprint(tf.cast(x, tf.int64)), buckets), [operand])


def _integers_behind(scope: Scope, strings: str) -> tuple[str, tf.DType] | None:
    """The tensor of which these strings are the plain decimal text, with its type."""
    text = source_of(scope, strings)
    if text is None or text.op != "AsString" or ("width" in text.attr and text.attr["width"].i > 0):
        return None
    dtype = tf.as_dtype(text.attr["T"].type)
    return (text.input[0], dtype) if dtype.is_integer and dtype != tf.uint64 else None


def _fingerprint(numbers: Any) -> Words:
    """FarmHash's 64-bit fingerprint of each number's decimal text, which has from 1 to 20 characters."""
    is_negative = tf.cast(numbers < 0, tf.int64)
    leading = tf.truncatediv(tf.expand_dims(numbers, -1), _POWERS_OF_TEN[1:])
    length = tf.reduce_sum(tf.cast(tf.not_equal(leading, 0), tf.int64), -1) + 1 + is_negative

    # Eight characters from each start, as a little-endian word. Those beyond the text are meaningless, and not used.
    starts = tf.expand_dims(length, -1) * _STARTS[0] // 2 + _STARTS[1]
    places = tf.expand_dims(starts, -1) + np.arange(8)
    spread_numbers, spread_length, spread_sign = (each[..., None, None] for each in (numbers, length, is_negative))
    powers = tf.gather(_POWERS_OF_TEN, (spread_length - 1 - places) % len(_POWERS_OF_TEN))
    digits = tf.abs(tf.truncatemod(tf.truncatediv(spread_numbers, powers), 10))
    codes = tf.where(tf.equal(places + 1, spread_sign), word(ord("-")), digits + ord("0"))
    chunks = tf.reduce_sum(codes * 256 ** np.arange(8), -1)
    head, ninth, middle, last_1, last_4, last_8, last_16 = (tf.gather(chunks, at, axis=-1) for at in range(7))

    factor = length * 2 + word(_K2)
    from_1 = (head % 256 + middle % 256 * 256) * word(_K2), (length + last_1 % 256 * 4) * word(_K0)
    from_4 = length + head % 2**32 * 8, last_4 % 2**32
    a = head + word(_K2)
    from_8 = rotated_right(last_8, 37) * factor + a, (rotated_right(a, 25) + last_8) * factor
    a, b, c, d = head * word(_K1), ninth, last_8 * factor, last_16 * word(_K2)
    from_17 = rotated_right(a + b, 43) + rotated_right(c, 30) + d, a + rotated_right(b + word(_K2), 18) + c
    is_tiny = length < 4
    first, second = (
        tf.where(is_tiny, tiny, tf.where(length < 8, short, tf.where(length < 17, medium, long)))
        for tiny, short, medium, long in zip(from_1, from_4, from_8, from_17, strict=True)
    )
    once = _mixed(xor(first, second) * tf.where(is_tiny, word(1), factor))
    return tf.where(is_tiny, once * word(_K2), _mixed(xor(second, once) * factor) * factor)


def _mixed(words: Words) -> Words:
    return xor(words, shifted_right(words, 47))


def _spell_out_cross(scope: Scope, node: Node) -> None:
    sparse, dense = (list(node.attr[name].list.type) for name in ("sparse_types", "dense_types"))
    if not node.attr["hashed_output"].b or tf.string in (*sparse, *dense):
        return
    count, key, buckets = len(sparse), node.attr["hash_key"].i, node.attr["num_buckets"].i or 2**63 - 1

    def cross(*operands: Any) -> None:
        indices, values, shapes = (operands[count * part : count * (part + 1)] for part in range(3))
        places, features, shape = _combinations(indices, values, shapes, operands[3 * count :])
        tf.identity_n([places, remainder(functools.reduce(_joined, features, word(key)), buckets), shape])

    splice(scope, node, cross, [(name, tf.int64) for name in node.input[: 3 * count + len(dense)]])


def _combinations(
    indices: Sequence[Any], values: Sequence[Any], shapes: Sequence[Any], dense: Sequence[Any]
) -> tuple[Any, list[Any], Any]:
    """Every choice of one feature from each column of a row: its place, each column's feature, and the dense shape."""
    batch = (shapes[0] if shapes else tf.shape(dense[0], tf.int64))[0]
    counts = [
        *(tf.raw_ops.DenseBincount(input=each[:, 0], size=batch, weights=np.zeros(0, np.int64)) for each in indices),
        *(tf.fill([batch], tf.shape(each, tf.int64)[1]) for each in dense),
    ]
    totals = functools.reduce(operator.mul, counts)
    most = tf.reduce_max(totals, 0)
    if indices:
        places = tf.where(tf.range(most) < tf.expand_dims(totals, 1))
    else:  # The same, with a size that TensorRT knows beforehand.
        places = tf.stack([tf.range(batch * most) // most, tf.range(batch * most) % most], 1)
    rows, choice, features = places[:, 0], places[:, 1], []
    for column, sizes in reversed(list(zip([*values, *dense], counts, strict=True))):  # The last changes fastest.
        start, size = tf.gather(tf.cumsum(sizes, exclusive=True), rows), tf.gather(sizes, rows)
        features.append(tf.gather(tf.reshape(column, [-1]), start + choice % size))
        choice //= size
    return places, features[::-1], tf.stack([batch, most])


def _joined(first: Words, second: Words) -> Words:
    """TensorFlow's fingerprint of two fingerprints."""
    factor = word(_CROSSING_FACTOR)
    return _mixed(_mixed(xor(xor(first, factor), _mixed(second * factor) * factor) * factor) * factor)
