"""TFLite's fused LSTM and RNN operators: as the converter writes them, and with the options that it no longer uses."""

from functools import partial
from itertools import product

from ai_edge_litert import schema_py_generated as schema

from tests.sweep.case import case, real, whole
from tests.sweep.tflite_builder import BuiltCase
from tests.sweep.tflite_case import LiteCase

_UNITS, _PROJECTED, _FEATURES = 6, 4, 5
_STORED_AS = {"float": "float32", "float16": "float16", "dynamic": "int8"}


def _stacked(keras, x):
    return keras.layers.Dense(3)(keras.layers.LSTM(16)(keras.layers.LSTM(40, return_sequences=True)(x)))


def _stacked_loops(keras, x):
    """The converter fuses no GRU, nor Keras 3's LSTM, and writes a loop for each."""
    return keras.layers.GRU(6)(keras.layers.GRU(8, return_sequences=True)(x))


def _from_a_state(keras, x, h, c):
    return keras.layers.LSTM(6, return_sequences=True)(x, initial_state=[h, c])


def _from_a_computed_state(keras, x, context):
    return keras.layers.LSTM(6)(x, initial_state=[keras.layers.Dense(6)(context), keras.layers.Dense(6)(context)])


def _text(keras, ids):
    return keras.layers.Bidirectional(keras.layers.LSTM(8))(keras.layers.Embedding(50, 8)(ids))


def from_keras():
    def setting(name, build, *inputs, storage="float"):
        return LiteCase.of(case(f"keras2-layers-{name}", build, *inputs, keras="tf_keras"), storage)

    def layer(**settings):
        return lambda keras, x: keras.layers.LSTM(12, **settings)(x)

    for storage, steps in product(("float", "float16", "dynamic", "int8"), (6, 30)):
        sequence = real(1, steps, 90, within=(-1, 1))
        yield setting(f"lstm-{steps}-steps", layer(return_sequences=True), sequence, storage=storage)
    for storage in ("float", "dynamic"):
        yield setting("stacked-lstm", _stacked, real(1, 12, 30, within=(-1, 1)), storage=storage)
    yield setting("stacked-grus", _stacked_loops, real(1, 12, 5))
    yield setting("lstm-at-batch-3", layer(), real(3, 14, 5))
    yield setting("lstm-backwards", layer(go_backwards=True, return_sequences=True), real(1, 14, 5))
    yield setting("lstm-time-major", layer(time_major=True, return_sequences=True), real(14, 2, 5))
    yield setting("lstm-of-one-step", layer(), real(1, 1, 5))
    yield setting("lstm-from-a-state", _from_a_state, real(1, 7, 5), real(1, 6), real(1, 6, within=(-14, 14)))
    yield setting("lstm-from-a-computed-state", _from_a_computed_state, real(1, 7, 5), real(1, 3))
    yield setting("bidirectional-lstm-of-text", _text, whole(1, 12, within=(0, 49)))


def _lstm_weights(model, dtype, features, extras):
    """The seventeen operands from the input weights to the projection's bias."""
    width = _PROJECTED if "projection" in extras else _UNITS

    def for_gates(count, *shape, **settings):
        first = -1 if "cifg" in extras else model.weights(*shape, **settings)
        return [first, *(model.weights(*shape, **settings) for _ in range(count - 1))]

    return [
        *for_gates(4, _UNITS, features, dtype=dtype),
        *for_gates(4, _UNITS, *[width] * ("diagonal" not in extras), dtype=dtype),
        *(for_gates(3, _UNITS, dtype=dtype) if "peepholes" in extras else [-1] * 3),
        *for_gates(4, _UNITS, mean=3.0 * ("saturating" in extras)),
        model.weights(width, _UNITS, dtype=dtype) if "projection" in extras else -1,
        model.weights(width) if "projection" in extras and "unbiased" not in extras else -1,
    ]


def _states(model, x, is_time_major, *widths):
    return [model.tensor([abs(model.shape(x)[is_time_major]), width], isVariable=True) for width in widths]


def _result(model, x, width):
    return model.tensor([*model.shape(x)[:-1], width])


def _options(kind, activation="TANH", **fields):
    function = getattr(schema.ActivationFunctionType, activation)
    return getattr(schema, f"{kind}OptionsT")(fusedActivationFunction=function, **fields)


def _lstm(model, x, dtype, extras=(), states=None, **options):
    width, is_one_step = _PROJECTED if "projection" in extras else _UNITS, len(model.shape(x)) == 2
    norms = [model.weights(_UNITS, mean=1) if "norm" in extras else -1 for _ in range(4)]
    norms[0] = -1 if "cifg" in extras else norms[0]
    states = states or _states(model, x, options.get("timeMajor", False), width, _UNITS)
    kind, name = ("LSTM", "LSTM") if is_one_step else ("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM")
    operands = [x, *_lstm_weights(model, dtype, _FEATURES, extras), *states, *norms * ("old" not in extras)]
    return model.add(kind, operands, [_result(model, x, width)], _options(name, **options))


def _unrolled(model, first, second, dtype):
    """Two steps that share their state tensors, of which the cell's is a result too."""
    states = _states(model, first, False, _UNITS, _UNITS)
    return [*_lstm(model, first, dtype, states=states), *_lstm(model, second, dtype, states=states), states[1]]


def _both_results(model, x, width, options):
    return [_result(model, x, 2 * width)] if options.get("mergeOutputs") else [_result(model, x, width) for _ in "fb"]


def _bidirectional_lstm(model, x, other=-1, *, dtype, extras=(), **options):
    width = _PROJECTED if "projection" in extras else _UNITS
    auxiliary = [model.weights(_UNITS, _FEATURES, dtype=dtype) if "auxiliary" in extras else -1 for _ in range(8)]
    weights = [number for _ in "fb" for number in _lstm_weights(model, dtype, _FEATURES, extras)]
    operands = [x, *weights, *_states(model, x, options["timeMajor"], width, _UNITS, width, _UNITS), other, *auxiliary]
    results = _both_results(model, x, width, options)
    return model.add("BIDIRECTIONAL_SEQUENCE_LSTM", operands, results, _options("BidirectionalSequenceLSTM", **options))


def _rnn_operands(model, x, dtype, is_time_major):
    matrices = [model.weights(_UNITS, width, dtype=dtype) for width in (_FEATURES, _UNITS)]
    return [*matrices, model.weights(_UNITS), *_states(model, x, is_time_major, _UNITS)]


def _rnn(model, x, dtype, **options):
    kind, name = ("RNN", "RNN") if len(model.shape(x)) == 2 else ("UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNN")
    operands = [x, *_rnn_operands(model, x, dtype, options.get("timeMajor", False))]
    return model.add(kind, operands, [_result(model, x, _UNITS)], _options(name, **options))


def _bidirectional_rnn(model, x, other=-1, *, dtype, extras=(), **options):
    auxiliary = [model.weights(_UNITS, _FEATURES, dtype=dtype) if "auxiliary" in extras else -1 for _ in "fb"]
    passes = [number for _ in "fb" for number in _rnn_operands(model, x, dtype, options["timeMajor"])]
    results, settings = _both_results(model, x, _UNITS, options), _options("BidirectionalSequenceRNN", **options)
    return model.add("BIDIRECTIONAL_SEQUENCE_RNN", [x, *passes, other, *auxiliary], results, settings)


def _built(name, build, *inputs, storage="float", refused=None, **settings):
    model = case(name, partial(build, dtype=_STORED_AS[storage], **settings), *inputs)
    return BuiltCase.of(model, storage, refused=refused)


def built():
    rows, long, step = (real(*sizes, _FEATURES, within=(-1, 1)) for sizes in ((2, 7), (1, 24), (3,)))
    by_time, free = real(7, 2, _FEATURES, within=(-1, 1)), real(1, -9, _FEATURES)
    every = ("cifg", "peepholes", "projection", "norm")
    for extras in (("old",), *((each,) for each in (*every, "diagonal")), ("projection", "unbiased"), every):
        yield _built(f"lstm-{'-'.join(extras)}", _lstm, rows, extras=extras)
    for extras, storage in product((("old",), every[:2], every[1:3], every[3:]), ("float16", "dynamic")):
        yield _built(f"lstm-{'-'.join(extras)}", _lstm, rows, storage=storage, extras=extras)
    for extras, storage in product((("old",), every), ("float", "dynamic")):
        yield _built(f"lstm-step-{'-'.join(extras)}", _lstm, step, storage=storage, extras=extras)
    for activation in ("RELU", "RELU6", "RELU_N1_TO_1"):
        yield _built(f"lstm-{activation}", _lstm, rows, activation=activation)
    for clip in (0.0, 0.5, 10.0, 24.0):
        yield _built(f"lstm-clipped-to-{clip:g}", _lstm, long, extras=("saturating",), cellClip=clip)
    yield _built("lstm-projection-clipped", _lstm, rows, extras=("projection",), projClip=0.2)
    yield _built("lstm-time-major", _lstm, by_time, timeMajor=True)
    yield _built("lstm-time-major-of-one-row", _lstm, real(7, 1, _FEATURES), timeMajor=True, cellClip=1.0)
    yield _built("lstm-of-free-length", _lstm, free, cellClip=2.0, extras=("saturating",))
    yield _built("lstm-of-free-length-unclipped", _lstm, free)
    yield _built("lstm-unrolled", _unrolled, step, step)
    yield _built("lstm-without-activation", _lstm, rows, activation="NONE", refused="UNIDIRECTIONAL_SEQUENCE_LSTM")
    for activation, x in product(("TANH", "RELU", "RELU6", "RELU_N1_TO_1", "NONE"), (rows, step)):
        yield _built(f"rnn-{activation}-rank-{len(x.shape)}", _rnn, x, activation=activation)
    for storage in _STORED_AS:
        yield _built("rnn-time-major", _rnn, by_time, storage=storage, timeMajor=True)
    yield _built("rnn-of-free-length", _rnn, free)
    yield _built("rnn-of-signs", _rnn, rows, activation="SIGN_BIT", refused="UNIDIRECTIONAL_SEQUENCE_RNN")
    for kind, build in (("lstm", _bidirectional_lstm), ("rnn", _bidirectional_rnn)):
        name, faulty = f"bidirectional-{kind}", "BIDIRECTIONAL_SEQUENCE_RNN" if kind == "rnn" else None
        for storage in ("float", "dynamic"):
            yield _built(name, build, rows, storage=storage, timeMajor=False)
            yield _built(
                f"{name}-auxiliary", build, rows, rows, storage=storage, extras=("auxiliary",), timeMajor=False
            )
        yield _built(f"{name}-time-major", build, by_time, storage="dynamic", timeMajor=True, refused=faulty)
        yield _built(f"{name}-merged", build, long, timeMajor=False, mergeOutputs=True)
        yield _built(f"{name}-merged-time-major", build, by_time, timeMajor=True, mergeOutputs=True)
        yield _built(f"{name}-of-two-inputs", build, rows, rows, timeMajor=False, refused=faulty)
        yield _built(f"{name}-of-two-inputs-time-major", build, by_time, by_time, timeMajor=True)
        yield _built(f"{name}-RELU6", build, free, timeMajor=False, activation="RELU6")
    yield _built(
        "bidirectional-lstm-with-all", _bidirectional_lstm, by_time, extras=every[:3], timeMajor=True, cellClip=0.7
    )
    merged = {"timeMajor": False, "mergeOutputs": True, "refused": "BIDIRECTIONAL_SEQUENCE_LSTM"}
    yield _built("bidirectional-lstm-merged-rows", _bidirectional_lstm, rows, **merged)


def recurrent():
    yield from from_keras()
    yield from built()
