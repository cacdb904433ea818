"""Feature columns, in Keras's DenseFeatures and in the graphs that estimators build."""

import tempfile
from pathlib import Path

import tensorflow as tf

from tests.sweep.case import among, case, real, whole
from tests.sweep.tables import WORDS, integers, strings

columns = tf.feature_column
VOCABULARY = [12, 36, 1138, 42]
NUMBERS = integers([*VOCABULARY, -1, -1, -1, -1, 0, 7], -12, 2)
TEXTS = strings(-12, 2, values=[*WORDS, "", "", "", "other"])
IDS = whole(-12, 2, within=(-1, 4), dtype="int64")
AGES = among([-3, 0, 17.9, 18, 18.1, 65, 99], -12, 1)
AMOUNTS = real(-12, 2, within=(0.1, 3))


def _listed(vocabulary, key="x0", **settings):
    return columns.categorical_column_with_vocabulary_list(key, vocabulary, **settings)


def _from_a_file(vocabulary, folder, **settings):
    path = Path(folder, "vocabulary.txt")
    path.write_text("".join(f"{entry}\n" for entry in vocabulary))
    return columns.categorical_column_with_vocabulary_file("x0", str(path), **settings)


def _buckets(key):
    return columns.bucketized_column(columns.numeric_column(key), [0, 18, 65])


_FOLDER = tempfile.TemporaryDirectory()  # A vocabulary file has to last until its model is saved.
CATEGORICAL = {
    "identity": (lambda: columns.categorical_column_with_identity("x0", 5), [IDS]),
    "identity-with-default": (lambda: columns.categorical_column_with_identity("x0", 3, default_value=1), [IDS]),
    "integers": (lambda: _listed(VOCABULARY), [NUMBERS]),
    "integers-with-default": (lambda: _listed(VOCABULARY, default_value=2), [NUMBERS]),
    "integers-with-buckets": (lambda: _listed(VOCABULARY, num_oov_buckets=3), [NUMBERS]),
    "integers-from-a-file": (lambda: _from_a_file(VOCABULARY, _FOLDER.name, dtype=tf.int64), [NUMBERS]),
    "integers-hashed": (lambda: columns.categorical_column_with_hash_bucket("x0", 7, tf.int64), [NUMBERS]),
    "strings": (lambda: _listed(WORDS), [TEXTS]),
    "strings-as-a-vector": (lambda: _listed(WORDS), [strings(-12)]),
    "strings-of-any-length": (lambda: _listed(WORDS), [strings(-5, -3)]),
    "strings-all-missing": (lambda: _listed(WORDS), [strings(-3, 2, values=[""])]),
    "strings-with-default": (lambda: _listed(WORDS, default_value=0), [TEXTS]),
    "strings-with-one-bucket": (lambda: _listed(WORDS, num_oov_buckets=1), [TEXTS]),
    "strings-from-a-file": (lambda: _from_a_file(WORDS, _FOLDER.name), [TEXTS]),
    "buckets": (lambda: _buckets("x0"), [AGES]),
    "weighted": (
        lambda: columns.weighted_categorical_column(_listed(VOCABULARY, default_value=0), "x1"),
        [integers([*VOCABULARY, 7], -12, 2), AMOUNTS],
    ),
    "crossed": (lambda: columns.crossed_column([_listed(WORDS), _buckets("x1")], 13), [TEXTS, AGES]),
    "strings-hashed": (lambda: columns.categorical_column_with_hash_bucket("x0", 7), [TEXTS]),
    "strings-crossed": (lambda: columns.crossed_column(["x0", "x1"], 13), [TEXTS, TEXTS]),
}
REFUSED = {"strings-hashed": "StringToHashBucketFast", "strings-crossed": "SparseCross"}
DENSE = {
    "indicator": columns.indicator_column,
    **{
        f"embedding-{way}": lambda column, way=way: columns.embedding_column(column, 3, way)
        for way in ("mean", "sum", "sqrtn")
    },
    "embedding-clipped": lambda column: columns.embedding_column(column, 3, max_norm=0.5),
}


def _features(inputs):
    return {f"x{number}": tensor for number, tensor in enumerate(inputs)}


def _dense_features(make):
    return lambda keras, *inputs: keras.layers.DenseFeatures(make())(_features(inputs))


def _input_layer(make):
    return lambda *inputs: tf.compat.v1.feature_column.input_layer(_features(inputs), make())


def _linear_model(make, combiner):
    def build(*inputs):
        with tf.compat.v1.variable_scope("linear", custom_getter=_starting_at_random):
            return tf.compat.v1.feature_column.linear_model(_features(inputs), make(), 2, combiner)

    return build


def _starting_at_random(getter, *arguments, **settings):
    return getter(*arguments, **settings | {"initializer": tf.compat.v1.random_normal_initializer(seed=0)})


def _in_parts(build):
    """With each variable in two parts, as an estimator keeps them."""

    def partitioned(*inputs):
        with tf.compat.v1.variable_scope("parts", partitioner=tf.compat.v1.fixed_size_partitioner(2)):
            return build(*inputs)

    return partitioned


def _both(name, make, inputs, refused=None):
    saved = {"saved_as": "saved_model", "refused": refused}
    yield case(f"columns-{name}-in-keras", _dense_features(make), *inputs, keras="tf_keras", **saved)
    yield case(f"columns-{name}-in-a-graph", _input_layer(make), *inputs, **saved)


def _cases():
    for name, (make, inputs) in CATEGORICAL.items():
        saved = {"saved_as": "saved_model", "refused": REFUSED.get(name)}
        for label, wrap in DENSE.items():
            if label in ("indicator", "embedding-mean") or name in ("integers", "weighted"):
                yield from _both(
                    f"{name}-{label}", lambda make=make, wrap=wrap: [wrap(make())], inputs, REFUSED.get(name)
                )
        for combiner in ("sum", "mean", "sqrtn") if name in ("integers", "weighted") else ("sum",):
            yield case(
                f"columns-{name}-linear-{combiner}",
                _linear_model(lambda make=make: [make()], combiner),
                *inputs,
                **saved,
            )
    yield from _both(
        "numeric", lambda: [columns.numeric_column("x0", (2,), default_value=1.0), _buckets("x1")], [AMOUNTS, AGES]
    )
    yield from _both("normalised", lambda: [columns.numeric_column("x0", normalizer_fn=lambda x: (x - 40) / 9)], [AGES])

    def pair():
        return [_listed(WORDS), _listed(WORDS, "x1")]

    def mixed():
        return [
            columns.embedding_column(_listed(WORDS), 3),
            columns.indicator_column(_listed(VOCABULARY, "x1")),
            _buckets("x2"),
        ]

    shared = _input_layer(lambda: tf.compat.v1.feature_column.shared_embedding_columns(pair(), 3))
    yield case("columns-shared", shared, TEXTS, TEXTS, saved_as="saved_model")
    yield case("columns-in-parts", _in_parts(_input_layer(mixed)), TEXTS, NUMBERS, AGES, saved_as="saved_model")
    for kind in ("h5", "keras"):
        yield case(f"columns-as-{kind}", _dense_features(mixed), TEXTS, NUMBERS, AGES, keras="tf_keras", saved_as=kind)
    for opset in (11, 13, 18):
        saved = {"saved_as": "saved_model", "options": {"opset": opset}}
        yield case(f"columns-opset{opset}", _input_layer(mixed), TEXTS, NUMBERS, AGES, **saved)


CASES = list(_cases())
