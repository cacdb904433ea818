"""Keras's lookup, encoding, bucketing and normalising layers, in each output mode and each kind of file."""

import itertools

import numpy as np
import tensorflow as tf

from tests.sweep.case import among, case, real, whole
from tests.sweep.tables import EVERY_LENGTH, WORDS, integers, strings

VOCABULARY = [12, 36, 1138, 42, -5]
NUMBERS = [*VOCABULARY, 0, -1, 7, 8, 9, 2**35]
BOUNDARIES = [-1.5, 0.0, 0.1, 18.0, 50000.0]
AROUND = [np.nextafter(np.float32(edge or 1e-30), np.float32(way)) for edge in BOUNDARIES for way in (-1e9, 1e9)]
MODES = ("int", "one_hot", "multi_hot", "count", "tf_idf")
FILES = [
    (label, module, kind)
    for label, module in (("keras2", "tf_keras"), ("keras3", "keras"))
    for kind in ("keras", "h5", "saved_model")
]


def _layer(kind, *, adapted_to=None, then_dense=False, **settings):
    def build(keras, x, *amounts):
        layer = getattr(keras.layers, kind)(**settings)
        if adapted_to is not None:
            layer.adapt(np.array(adapted_to))
        encoded = layer(x, count_weights=amounts[0]) if amounts else layer(x)
        return keras.layers.Dense(2)(encoded) if then_dense else encoded

    return build


def _lookups(mode):
    """Settings by name. One-hot encoding takes one value for each example."""
    width = 1 if mode == "one_hot" else 3
    weights = {"idf_weights": [0.5, 1.5, 2.0, 0.25, 3.0]} if mode == "tf_idf" else {}
    for kind, label, vocabulary, mask, make in (
        ("IntegerLookup", "integers", VOCABULARY, 0, lambda values: integers(values or NUMBERS, -12, width)),
        (
            "StringLookup",
            "strings",
            WORDS,
            "",
            lambda values: strings(-12, width, **({"values": values} if values else {})),
        ),
    ):
        for name, settings in {
            "plain": {},
            "masked": {"mask_token": mask},
            "no-unknown": {"num_oov_indices": 0},
            "three-unknown": {"num_oov_indices": 3, "mask_token": mask},
            **({} if mode == "int" else {"padded": {"max_tokens": 9, "pad_to_max_tokens": True}}),
        }.items():
            build = _layer(kind, vocabulary=vocabulary, output_mode=mode, **weights, **settings)
            refusal = "StringToHashBucketFast" if (label, name) == ("strings", "three-unknown") else None
            yield f"{label}-{mode}-{name}", build, [make(vocabulary if name == "no-unknown" else None)], refusal


def _others():
    for mode in MODES[:4]:
        width = 1 if mode == "one_hot" else 3
        reals = among([*BOUNDARIES, *AROUND, 5.0], -16, width)
        yield f"buckets-{mode}", _layer("Discretization", bin_boundaries=BOUNDARIES, output_mode=mode), [reals], None
        hashing = _layer("Hashing", num_bins=7, mask_value=0, output_mode=mode)
        yield f"hashing-{mode}", hashing, [integers(EVERY_LENGTH, -41, width)], None
        if mode != "int":
            encoding = _layer("CategoryEncoding", num_tokens=6, output_mode=mode)
            yield f"categories-{mode}", encoding, [whole(-9, width, within=(0, 5))], None
    counted = _layer("CategoryEncoding", num_tokens=6, output_mode="count")
    yield "categories-weighted", counted, [whole(-4, 5, within=(0, 5)), real(-4, 5)], None
    yield "categories-of-any-length", counted, [whole(-4, -5, within=(0, 5))], None
    yield "categories-of-reals", counted, [among([0, 1, 2, 5], -4, 2)], None
    many = _layer("IntegerLookup", vocabulary=list(range(1, 15000, 3)), output_mode="count", then_dense=False)
    yield "integers-of-a-large-vocabulary", many, [whole(-3, -40, within=(0, 60), dtype="int64")], None
    yield "integers-from-reals", _layer("IntegerLookup", vocabulary=VOCABULARY), [among(NUMBERS[:-1], -10, 1)], None
    indices = [whole(-9, 2, within=(-1, 8), dtype="int64")]
    yield "integers-inverted", _layer("IntegerLookup", vocabulary=VOCABULARY, invert=True, mask_token=0), indices, None
    yield "strings-inverted", _layer("StringLookup", vocabulary=WORDS, invert=True, mask_token=""), indices, None
    sparse = _layer("IntegerLookup", vocabulary=VOCABULARY, output_mode="count", sparse=True, then_dense=True)
    yield "integers-sparse", sparse, [integers(NUMBERS, -6, 3)], None
    yield "hashing-of-strings", _layer("Hashing", num_bins=7), [strings(-3, 1)], "StringToHashBucketFast"
    yield "buckets-of-integers", _layer("Discretization", bin_boundaries=[0.0, 2.5, 9.0]), [whole(-20, 2)], None
    for mode in ("int", "one_hot"):

        def crossing(keras, *columns, mode=mode):
            return keras.layers.HashedCrossing(11, output_mode=mode)(columns)

        yield f"crossing-{mode}", crossing, [integers(NUMBERS, -11, 1)] * 2, None
    for name, settings in {
        "by-feature": {"mean": [1.0, 50.0, -3.0], "variance": [4.0, 1e4, 0.0]},
        "as-a-whole": {"axis": None, "mean": 2.0, "variance": 9.0},
        "inverted": {"mean": [1.0, 50.0, -3.0], "variance": [4.0, 1e4, 0.5], "invert": True},
    }.items():
        yield f"normalising-{name}", _layer("Normalization", **settings), [real(-4, 3)], None


def _adapted():
    rows = np.random.default_rng(0).choice(VOCABULARY, (20, 3))
    for mode in ("int", "multi_hot", "tf_idf"):
        lookup = _layer("IntegerLookup", adapted_to=rows[:, :1], output_mode=mode)
        yield f"adapted-integers-{mode}", lookup, [integers(NUMBERS, -6, 3)], None
    yield "adapted-strings", _layer("StringLookup", adapted_to=WORDS, output_mode="count"), [strings(-6, 3)], None
    buckets = _layer("Discretization", adapted_to=rows.astype(np.float32), num_bins=4)
    yield "adapted-buckets", buckets, [among(NUMBERS, -6, 3)], None
    yield "adapted-normalising", _layer("Normalization", adapted_to=rows.astype(np.float32)), [real(-4, 3)], None


def _feature_space(keras, *_):
    space = keras.utils.FeatureSpace
    features = {
        "x0": space.integer_categorical(num_oov_indices=2),
        "x1": space.float_discretized(4),
        "x2": space.float_normalized(),
        "x3": space.integer_hashed(5),
        "x4": space.string_categorical(),
    }
    layer = space(features, crosses=[("x0", "x1"), ("x3", "x4")], crossing_dim=8)
    examples = [VOCABULARY, BOUNDARIES, BOUNDARIES, VOCABULARY, WORDS]
    layer.adapt(tf.data.Dataset.from_tensor_slices(dict(zip(features, examples, strict=True))))
    return keras.Model(list(layer.get_inputs().values()), layer.get_encoded_features())


def _settings(module):
    ids = integers(NUMBERS[:-1], -11, 1, dtype="int32" if module == "keras" else "int64")
    yield from itertools.chain(*map(_lookups, MODES), _others(), _adapted())
    yield "feature-space", _feature_space, [ids, among(BOUNDARIES, -11, 1), real(-11, 1), ids, strings(-11, 1)], None


# Neither Keras can save an adapted vocabulary in an .h5 file.
NOT_IN_H5 = ("adapted-integers", "adapted-strings", "feature-space")

CASES = [
    case(f"{label}-{name}-as-{kind}", build, *inputs, keras=module, saved_as=kind, refused=refusal)
    for label, module, kind in FILES
    for name, build, inputs, refusal in _settings(module)
    if kind != "h5" or not name.startswith(NOT_IN_H5)
]
