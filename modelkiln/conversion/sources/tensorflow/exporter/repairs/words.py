"""Unsigned 64-bit words in int64 tensors, with only the arithmetic that every opset and TensorRT have."""

from typing import Any

import numpy as np
import tensorflow as tf

Words = Any  # A tensor of int64, whose sums and products wrap round.

_NIBBLE_WEIGHTS = 16 ** np.arange(16, dtype=np.int64)
_NIBBLE_XORS = np.bitwise_xor.outer(np.arange(16), np.arange(16)).ravel()


def word(value: int) -> Words:
    """The constant with the bits of this unsigned number."""
    return tf.constant(np.array(value % 2**64, np.uint64).view(np.int64))


def shifted_right(words: Words, bits: int) -> Words:
    return words // 2**bits % 2 ** (64 - bits)


def rotated_right(words: Words, bits: int) -> Words:
    return shifted_right(words, bits) + words * 2 ** (64 - bits)


def xor(first: Words, second: Words) -> Words:
    """The exclusive or, looked up for four bits at a time."""
    high, low = (tf.expand_dims(each, -1) // _NIBBLE_WEIGHTS % 16 for each in (first, second))
    return tf.reduce_sum(tf.gather(_NIBBLE_XORS, high * 16 + low) * _NIBBLE_WEIGHTS, -1)


def remainder(words: Words, divisor: int) -> Words:
    """The remainder of the unsigned value. A negative int64 stands for a value that is 2^64 larger."""
    return (words % divisor - tf.cast(words < 0, tf.int64) * (-(2**64) % divisor)) % divisor
