"""Lookup tables, and the counting, hashing, sparse and string operators that go with them."""

import itertools

import numpy as np
import tensorflow as tf

from tests.sweep.case import Input, among, case, real, weights, whole

EXTREMES = [-(2**63), 2**63 - 1]
SPREAD = [-(2**40), -7, 0, 3, 1000, 99999, 2**33, 2**33 + 1, 2**62]
WORDS = ["red", "green", "blue", "Grün", "a b"]
TEXTS = [*WORDS, "", "RED", "grün", "GRÜN", "Straße", "x"]


def integers(values, *shape, dtype="int64"):
    return among(values, *shape, dtype=dtype)


def strings(*shape, values=TEXTS):
    return among(values, *shape, dtype="string")


def _table(keys, values, default, key_type=tf.int64):
    values = tf.constant(np.array(values))
    content = tf.lookup.KeyValueTensorInitializer(tf.constant(keys, key_type), values)
    return tf.lookup.StaticHashTable(content, tf.constant(default, values.dtype))


def _near(keys):
    return [*keys, *(key + step for key in keys for step in (-1, 1))]


def _lookup(keys, values, default, key_type=tf.int64):
    return lambda x: _table(keys, values, default, key_type).lookup(x)


def _in_a_loop(keys, key_type):
    def build(x):
        table = _table(keys, np.arange(len(keys)), -1, key_type)
        return tf.map_fn(lambda row: table.lookup(row) + table.size(), x, fn_output_signature=tf.int64)

    return build


def _in_branches(x):
    first, second = _table(SPREAD, np.arange(9), -1), _table([3, 4], np.array([7, 8]), 0)
    return tf.cond(x[0, 0] > 3, lambda: first.lookup(x), lambda: second.lookup(x))


def _chain_of_states(x):
    table = _table([0, 3, 1000], np.array([3, 1000, 7]), 0)
    return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, table.lookup(y)), (0, x))[1]


def _with_a_computed_default(x):
    table = _table(SPREAD, np.arange(9), -1)
    return tf.raw_ops.LookupTableFindV2(table_handle=table.resource_handle, keys=x, default_value=x[0, 0])


def _with_buckets(keys, key_type):
    def build(x):
        content = tf.lookup.KeyValueTensorInitializer(tf.constant(keys, key_type), np.arange(len(keys)))
        return tf.lookup.StaticVocabularyTable(content, 3).lookup(x)

    return build


KEYS = {"close": [5, 2, 9, -3], "spread": SPREAD, "one": [4], "two": [1, 10**6], "many": list(range(0, 70000, 700))}
SPREAD_IDS = integers(_near(SPREAD), -9, 3)
TABLES = [
    *(
        case(f"table-{name}", _lookup(keys, np.arange(len(keys)) * 3, -1), integers([*_near(keys), *EXTREMES], -80, 4))
        for name, keys in KEYS.items()
    ),
    case("table-int32", _lookup([7, 500], np.int32([1, 2]), 0, tf.int32), integers([7, 8, 500], -6, dtype="int32")),
    *(
        case(f"table-{label}-to-{name}", _lookup(keys[:3], values, default, key_type), spec)
        for label, keys, key_type, spec in (
            ("integers", SPREAD, tf.int64, SPREAD_IDS),
            ("strings", WORDS, tf.string, strings(-6, 2)),
        )
        for name, values, default in (
            ("float32", np.float32([0.5, -1, 3]), 0.25),
            ("float64", np.float64([0.1, -1, 3]), 0.25),
            ("int32", np.int32([4, 5, 6]), -1),
            ("strings", ["a", "", "ü"], "?"),
        )
    ),
    case("table-of-a-scalar", _lookup(SPREAD, np.arange(9), -1), integers([3])),
    case(
        "table-of-a-constant",
        lambda x: x + _lookup(SPREAD, np.arange(9), -1)(tf.constant([3, 4, 0], tf.int64)),
        SPREAD_IDS,
    ),
    case("table-with-a-computed-default", _with_a_computed_default, SPREAD_IDS),
    case("table-with-buckets", _with_buckets(SPREAD, tf.int64), SPREAD_IDS),
    case("table-with-string-buckets", _with_buckets(WORDS, tf.string), strings(-9), refused="StringToHashBucketFast"),
    *(
        case(f"table-{name}-{style}", build, spec, old_control_flow=style == "v1")
        for style in ("v1", "v2")
        for name, build, spec in (
            ("in-a-loop", _in_a_loop(SPREAD, tf.int64), SPREAD_IDS),
            ("of-strings-in-a-loop", _in_a_loop(WORDS, tf.string), strings(-6, 2)),
            ("in-branches", _in_branches, SPREAD_IDS),
            ("of-states", _chain_of_states, SPREAD_IDS),
        )
    ),
]


def _bincount(size, **settings):
    return lambda x, *amounts: tf.math.bincount(x, *amounts, minlength=size, maxlength=size, **settings)


IDS = whole(-3, -7, within=(0, 12))
COUNTS = [
    *(
        case(f"bincount-{size}-{name}-opset{opset}", _bincount(size, **settings), *inputs, options={"opset": opset})
        for size, opset in itertools.product((9, 3000), (13, 17))
        for name, settings, inputs in (
            ("by-row", {"axis": -1}, [IDS]),
            ("of-all", {}, [IDS]),
            ("of-a-vector", {"axis": -1, "dtype": tf.float32}, [whole(-9, within=(0, 12))]),
            ("binary", {"axis": -1, "binary_output": True}, [IDS]),
            ("weighted", {"axis": -1}, [IDS, real(-3, -7)]),
        )
    ),
    case("bincount-of-any-size", tf.math.bincount, IDS),
    case("bincount-of-any-size-weighted", tf.math.bincount, IDS, real(-3, -7)),
    case("bincount-of-any-size-by-row", lambda x: tf.math.bincount(x, axis=-1), IDS),
    case("bincount-of-nothing", lambda x: _bincount(4)(tf.boolean_mask(x, x > 50)), IDS),
]


def _hashed(buckets):
    return lambda x: tf.strings.to_hash_bucket_fast(tf.as_string(x), buckets)


def _crossed(*, sparse, **settings):
    def build(*columns):
        columns = [tf.sparse.from_dense(each) if at in sparse else each for at, each in enumerate(columns)]
        return tf.sparse.to_dense(tf.sparse.cross_hashed(columns, **settings), -1)

    return build


EVERY_LENGTH = [0, *EXTREMES, *(sign * (8765432109876543210 // 10**cut) for cut in range(19) for sign in (1, -1))]
COLUMN = whole(-4, 3, within=(-1, 1), dtype="int64")
HASHES = [
    *(case(f"hash-into-{count}", _hashed(count), integers(EVERY_LENGTH, -21, 2)) for count in (1, 1000, 2**63 - 1)),
    case("hash-of-int32", _hashed(97), whole(-40, within=(-(10**9), 10**9))),
    case("hash-in-a-loop", lambda x: tf.map_fn(_hashed(97), x), integers(EVERY_LENGTH, -21, 2)),
    case("hash-of-strings", lambda x: tf.strings.to_hash_bucket_fast(x, 9), strings(-3), refused="HashBucketFast"),
    case(
        "hash-with-a-key",
        lambda x: tf.strings.to_hash_bucket_strong(tf.as_string(x), 9, [1, 2]),
        IDS,
        refused="StringToHashBucketStrong",
    ),
    case("cross-dense", _crossed(sparse=[], num_buckets=101), integers(EVERY_LENGTH, -14, 3), integers(SPREAD, -14, 1)),
    case("cross-sparse", _crossed(sparse=[0, 1], num_buckets=1000, hash_key=5), COLUMN, COLUMN),
    case("cross-mixed", _crossed(sparse=[1]), COLUMN, COLUMN, COLUMN),
    case("cross-of-strings", _crossed(sparse=[]), strings(-3, 1), strings(-3, 1), refused="SparseCross"),
]


def _sparse(change):
    """A change to the entries above 0, of which some rows have none."""

    def build(x):
        result = change(tf.sparse.from_dense(tf.nn.relu(x)))
        return (result.indices, result.values, result.dense_shape) if isinstance(result, tf.SparseTensor) else result

    return build


def _backwards(x):
    return tf.SparseTensor(x.indices[::-1], x.values[::-1], x.dense_shape)


SPARSE_CHANGES = {
    "to-dense": lambda x: tf.sparse.to_dense(x, 7),
    "indicator": lambda x: tf.raw_ops.SparseToDense(
        sparse_indices=x.indices, output_shape=x.dense_shape, sparse_values=1.0, default_value=0.0
    ),
    "reshape": lambda x: tf.sparse.reshape(x, [2, -1, 2]),
    "reorder": lambda x: tf.sparse.reorder(_backwards(x)),
    "transpose": tf.sparse.transpose,
    "slice": lambda x: tf.sparse.slice(x, [1, 1], [3, 9]),
    "filled": lambda x: tf.sparse.fill_empty_rows(x, -5.0)[0],
    "filled-out-of-order": lambda x: tf.raw_ops.SparseFillEmptyRows(
        indices=x.indices[::-1], values=x.values[::-1], dense_shape=x.dense_shape, default_value=9.0
    ),
    "product": lambda x: tf.sparse.sparse_dense_matmul(x, weights(4, 3)),
    "product-adjoint": lambda x: tf.sparse.sparse_dense_matmul(x, tf.ones([2, x.dense_shape[0]]), True, True),
}
FEW = Input((-6, 4), make=lambda random, sizes: random.standard_normal(sizes) - 0.7)
SPARSE = [
    case(f"sparse-{name}{label}", _sparse(change), spec)
    for name, change in SPARSE_CHANGES.items()
    for label, spec in (("", FEW), ("-of-nothing", real(-6, 4, within=(-2, -1))))
]

STRINGS = [
    *(
        case(f"string-{name}-{label}", build, spec)
        for name, build in (("lower", tf.strings.lower), ("upper", tf.strings.upper))
        for label, spec in (
            ("scalar", strings(values=["Grün"])),
            ("vector", strings(-11)),
            ("cube", strings(-3, 2, -2)),
        )
    ),
    case("string-lower-of-nothing", lambda x: tf.strings.lower(x[:, 2:]), strings(-3, 2)),
    case("string-lower-of-unicode", lambda x: tf.strings.lower(x, "utf-8"), strings(-11), refused="StringLower"),
    case(
        "string-lower-looked-up",
        lambda x: _table(WORDS, range(5), -1, tf.string).lookup(tf.strings.lower(x)),
        strings(-11),
    ),
    *(
        case(f"string-{name}-opset{opset}", build, strings(-11, 1), options={"opset": opset})
        for opset in (11, 17, 19)
        for name, build in (("equal", lambda x: tf.equal(WORDS, x)), ("unequal", lambda x: tf.not_equal(x, "")))
    ),
    case("string-equal-computed", tf.equal, strings(-11, 1), strings(-11, 3)),
    case("string-rows", lambda x: tf.gather(x, [2, 0]), strings(-3, 2)),
    case("string-columns", lambda x: tf.gather(x, [1], axis=1), strings(-3, 2, 2)),
    case("string-rows-by-mask", lambda x, y: tf.boolean_mask(x, y > -1), strings(-3, 2), real(-3)),
    case("string-chosen", lambda x: tf.where(tf.equal(x, ""), "none", x), strings(-11, 2)),
]

CASES = [*TABLES, *COUNTS, *HASHES, *SPARSE, *STRINGS]
