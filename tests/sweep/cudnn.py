"""Recurrent layers as they are saved on a GPU. Keras's layers on a CPU give the expected results."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from unittest import mock

import numpy as np
import tensorflow as tf
import tf_keras
from keras.src.backend.tensorflow import rnn
from tf_keras.src.layers.rnn import cudnn_gru, cudnn_lstm, gru_lstm_utils, legacy_cells

from tests.sweep.case import Case, Input, real, whole

_UNITS, _PROJECTED, _FEATURES = 4, 3, 5
_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


@contextlib.contextmanager
def on_a_gpu(build="cuda"):
    """Make both versions of Keras write what they do where TensorFlow has a GPU and is built for this library."""
    facts = {"is_cuda_build": build == "cuda", "is_rocm_build": build == "rocm"}
    backend = gru_lstm_utils.generate_defun_backend
    functions = {}

    def gpu_function(name, device, function, attributes):
        # TensorFlow's optimiser makes this swap on a GPU, and a graph that is frozen there keeps it.
        functions[device] = function
        return backend(name, device, lambda **operands: functions["GPU"](**operands), attributes)

    with (
        mock.patch.object(rnn, "_is_gpu_available", return_value=True),
        mock.patch.object(gru_lstm_utils, "generate_defun_backend", gpu_function),
        mock.patch.object(gru_lstm_utils, "function_register"),
        mock.patch.object(tf.sysconfig, "get_build_info", return_value=facts),
        mock.patch.object(tf.compat.v2.sysconfig, "get_build_info", return_value=facts),
    ):
        yield


@dataclass(frozen=True)
class KerasCase(Case):
    """A Keras model, as a SavedModel that was written on a GPU."""

    library: str = "cuda"
    twin: Callable | None = None  # The same layers for a CPU, where `build` has some that only a GPU runs.

    def _save(self, folder, feeds):
        module = tf.Module()
        model = on_cpu = self._keras_model()
        if self.twin:
            on_cpu = Case(self.name, self.twin, self.inputs, self.keras)._keras_model()
            model.save_weights(folder / "weights.h5")
            on_cpu.load_weights(folder / "weights.h5")  # Keras itself translates cuDNN's weights.

        def results(layers, *x):
            return tf.nest.flatten(layers(x[0] if len(x) == 1 else list(x), training=False))

        module.weights = [getattr(weight, "_value", weight) for weight in model.variables]
        specs = [tf.TensorSpec(spec.declared, spec.dtype, f"x{number}") for number, spec in enumerate(self.inputs)]
        serve = tf.function(lambda *x: {f"y{at}": y for at, y in enumerate(results(model, *x))}, autograph=False)
        with on_a_gpu(self.library):
            tf.saved_model.save(module, folder / "model", serve.get_concrete_function(*specs))
        assert b"CudnnRNN" in (folder / "model/saved_model.pb").read_bytes()
        return folder / "model", None, [results(on_cpu, *map(tf.constant, arrays)) for arrays in feeds]


def _padded_ids(random, shape):
    """Ids with zeros after each row's length."""
    lengths = random.integers(1, shape[1] + 1, (shape[0], 1))
    return random.integers(1, 20, shape) * (np.arange(shape[1]) < lengths)


def _of_one_kind(keras, kind):
    def layer(keras, **settings):
        return getattr(keras.layers, kind)(_UNITS, **settings)

    def both(keras, **settings):
        return keras.layers.Bidirectional(layer(keras, **settings))

    def masked(keras, ids):
        return keras.layers.Embedding(20, _FEATURES, mask_zero=True)(ids)

    def with_states(keras, x, *states):
        return layer(keras, return_sequences=True, return_state=True)(x, initial_state=list(states))

    def setting(name, build, *inputs, **settings):
        return KerasCase(f"cudnn-{keras}-{kind}-{name}", build, inputs, keras, **settings)

    sequence, ids = real(-3, -6, _FEATURES), Input((-4, -7), "int32", make=_padded_ids)
    backwards = {"go_backwards": True, "return_sequences": True}
    yield setting("last", lambda k, x: layer(k)(x), real(1, 6, _FEATURES))
    yield setting("states", with_states, sequence, *[real(-3, _UNITS)] * (2 if kind == "LSTM" else 1))
    yield setting("backwards", lambda k, x: layer(k, **backwards)(x), sequence)
    yield setting("stacked", lambda k, x: both(k)(both(k, return_sequences=True)(x)), real(-2, 6, _FEATURES))
    yield setting("masked", lambda k, x: layer(k, return_state=True)(masked(k, x)), ids)
    yield setting("masked-both-ways", lambda k, x: both(k, return_sequences=True)(masked(k, x)), ids)
    if keras == "keras":
        for library in ("rocm", "metal"):
            yield setting(f"on-{library}", lambda k, x: layer(k)(x), sequence, library=library)
        return
    old = cudnn_lstm.CuDNNLSTM if kind == "LSTM" else cudnn_gru.CuDNNGRU
    for name, own in (("old", {}), ("old-backwards", backwards)):
        twin = partial(lambda k, x, own: layer(k, **own)(x), own=own)
        yield setting(name, lambda k, x, own=own: old(_UNITS, **own)(x), sequence, twin=twin)


def _keras_settings():
    for keras, kind in product(("keras", "tf_keras"), ("LSTM", "GRU")):
        yield from _of_one_kind(keras, kind)


@dataclass(frozen=True)
class Stack:
    """One cuDNN operator of several layers, as tf.contrib writes it."""

    mode: str = "lstm"
    layers: int = 2
    directions: int = 1
    projected: int = 0
    operator: str = "CudnnRNN"
    time_major: bool = True
    packing: str = "constant"

    @property
    def attributes(self):
        return {"rnn_mode": self.mode, "direction": "bidirectional" if self.directions == 2 else "unidirectional"}

    def passes(self):
        """For each layer and direction: the gates' input and recurrent matrices, any projection, and the biases."""
        random, gates, width = np.random.default_rng(0), _GATES[self.mode], self.projected or _UNITS
        for number in range(self.layers * self.directions):
            features = _FEATURES if number < self.directions else width * self.directions
            shapes = (gates, _UNITS, features), (gates, _UNITS, width), (bool(self.projected), width, _UNITS)
            yield [random.normal(0, 0.4, list(map(int, each))).astype("f") for each in (*shapes, (2 * gates, _UNITS))]

    def parts(self):
        matrices = [matrix for *own, _ in self.passes() for group in own for matrix in group]
        return matrices, [bias for *_, biases in self.passes() for bias in biases]

    def parameters(self):
        (matrices, biases), raw = self.parts(), tf.raw_ops
        flat = np.concatenate([each.ravel() for each in (*matrices, *biases)])
        sizes = {"num_layers": self.layers, "num_units": _UNITS, "input_size": _FEATURES, **self.attributes}
        if self.packing == "constant":
            return tf.constant(flat)
        if self.packing == "sized":
            return tf.reshape(flat, tf.reshape(raw.CudnnRNNParamsSize(T=tf.float32, S=tf.int32, **sizes), [1]))
        if self.projected:
            counts = {"num_params_weights": len(matrices), "num_params_biases": len(biases), "num_proj": self.projected}
            matrices, biases = raw.CudnnRNNParamsToCanonicalV2(params=flat, **counts, **sizes)
            return raw.CudnnRNNCanonicalToParamsV2(weights=matrices, biases=biases, num_proj=self.projected, **sizes)
        if self.packing == "repacked":
            matrices, biases = raw.CudnnRNNParamsToCanonical(params=flat, num_params=len(biases), **sizes)
        return raw.CudnnRNNCanonicalToParams(weights=matrices, biases=biases, **sizes)

    def __call__(self, x, h, c, lengths=None, params=None, **attributes):
        """The operands and the results have the batch first."""
        swapped = partial(tf.transpose, perm=[1, 0, 2]) if self.time_major else tf.identity
        operands = {"input": swapped(x), "input_h": swapped(h), "input_c": swapped(c) if self.mode == "lstm" else 0.0}
        if lengths is not None:
            operands |= {"sequence_lengths": lengths, "num_proj": self.projected, "time_major": self.time_major}
        params = self.parameters() if params is None else params
        results = getattr(tf.raw_ops, self.operator)(params=params, **operands, **self.attributes, **attributes)
        return [swapped(each) for each in results[: 3 if self.mode == "lstm" else 2]]

    def on_a_cpu(self, x, h, c, lengths=None):
        mask = None if lengths is None else tf.sequence_mask(lengths, x.shape[1])
        last, sequences = [], []
        for number, weights in enumerate(self.passes()):
            is_backward = bool(number % self.directions)
            settings = {"return_sequences": True, "return_state": True, "zero_output_for_mask": True}
            layer = tf_keras.layers.RNN(self._cell(x.shape[2], *weights), go_backwards=is_backward, **settings)
            first = [tf.constant(each[:, number]) for each in (c, h)[self.mode != "lstm" :]]
            y, *states = layer(tf.constant(x), initial_state=first, mask=mask)
            last.append(states[::-1])
            sequences.append(y[:, ::-1] if is_backward else y)
            if len(sequences) == self.directions:
                x, sequences = np.concatenate(sequences, 2), []
        return [x, *(np.stack(each, 1) for each in zip(*last, strict=True))]

    def _cell(self, features, w, r, projection, biases):
        """A cell of TensorFlow's with these weights, in the gate order that tf.contrib's own saver gives them."""
        order = {"lstm": [0, 2, 1, 3], "gru": [1, 0, 2]}.get(self.mode, [0])
        w, r = (np.concatenate(each[order]).T for each in (w, r))
        biases = biases.reshape(2, -1, _UNITS)[:, order].reshape(2, -1)
        if self.mode == "lstm":
            cell = legacy_cells.LSTMCell(_UNITS, num_proj=self.projected or None, forget_bias=0)
            weights = [np.concatenate([w, r]), biases.sum(0), *(each.T for each in projection)]
        elif self.mode == "gru":
            cell, weights = tf_keras.layers.GRUCell(_UNITS), [w, r, biases]
        else:
            cell, weights = tf_keras.layers.SimpleRNNCell(_UNITS, self.mode.removeprefix("rnn_")), [w, r, biases.sum(0)]
        cell.build(tf.TensorShape([None, features]))
        cell.set_weights(weights)
        return cell

    def inputs(self, batch=-3, steps=-6):
        count, width = self.layers * self.directions, self.projected or _UNITS
        lengths = [whole(batch, within=(0, abs(steps)))] * (self.operator == "CudnnRNNV3")
        return real(batch, steps, _FEATURES), real(batch, count, width), real(batch, count, _UNITS), *lengths


@dataclass(frozen=True)
class StackCase(Case):
    """A frozen graph of one `Stack`."""

    attributes: tuple = ()

    def _save(self, folder, feeds):
        with tf.Graph().as_default() as graph:
            inputs = [tf.compat.v1.placeholder(x.dtype, x.declared, f"x{at}") for at, x in enumerate(self.inputs)]
            outputs = [tf.identity(each, "y").name for each in self.build(*inputs, **dict(self.attributes))]
        (folder / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
        return folder / "model.pb", outputs, [self.build.on_a_cpu(*arrays) for arrays in feeds]


def _stack_settings():
    def setting(name, stack, *sizes, **settings):
        return StackCase(f"cudnn-{name}", stack, stack.inputs(*sizes), **settings)

    for mode, directions, operator in product(_GATES, (1, 2), ("CudnnRNN", "CudnnRNNV3")):
        yield setting(f"{operator}-{mode}-{directions}-way", Stack(mode, 2, directions, operator=operator))
    yield setting("second-version", Stack(layers=3, operator="CudnnRNNV2"), 2, 5)
    yield setting("batch-first", Stack("gru", 1, operator="CudnnRNNV3", time_major=False))
    for packing, mode in product(("packed", "repacked", "sized"), ("lstm", "gru")):
        yield setting(f"{packing}-{mode}", Stack(mode, 2, 2, packing=packing))
    for directions, packing in ((1, "constant"), (2, "repacked")):
        yield setting(
            f"projection-{directions}-way", Stack("lstm", 2, directions, _PROJECTED, "CudnnRNNV3", True, packing)
        )
    yield setting("with-dropout", Stack(), attributes=(("dropout", 0.5),))
    yield setting("choosing-its-input-mode", Stack(), attributes=(("input_mode", "auto_select"),))
    yield setting("skipping-its-input", Stack(), attributes=(("input_mode", "skip_input"),), refused="CudnnRNN")


CASES = [*_keras_settings(), *_stack_settings()]
