"""Write Keras files as other releases of Keras wrote them."""

import json

import h5py
import keras as keras3
import numpy as np
import pytest
import tf_keras

both = pytest.mark.parametrize("keras", [tf_keras, keras3], ids=["keras2", "keras3"])

_RECURRENT = {"return_sequences": False, "go_backwards": False, "stateful": False, "recurrent_initializer": "zeros"}
_GATED = _RECURRENT | {"activation": "tanh", "use_bias": True, "dropout": 0.0, "recurrent_dropout": 0.0}
_NORMALISATION = {"axis": -1, "epsilon": 1e-3, "center": True, "scale": True}
# What Keras 2 saves besides the settings that a test is about.
_ALSO_SAVED = {
    **dict.fromkeys(("CuDNNGRU", "CuDNNLSTM"), _RECURRENT),
    **dict.fromkeys(("Addons>GroupNormalization", "Addons>InstanceNormalization"), _NORMALISATION),
    "GRU": _GATED,
}


def saved(model, folder):
    model.save(folder / "model.h5")
    return folder / "model.h5"


def stated_version(path, version):
    """Make an .h5 file say that another Keras wrote it."""
    with h5py.File(path, "r+") as file:
        file.attrs["keras_version"] = file["model_weights"].attrs["keras_version"] = version
    return path


def masked_bidirectional(folder):
    """A model, and its file as if from standalone Keras."""
    layers = tf_keras.layers
    both_ways = layers.Bidirectional(layers.SimpleRNN(1, return_sequences=True, unroll=True))
    model = tf_keras.Sequential([layers.Embedding(4, 2, mask_zero=True, input_length=3), both_ways])
    return model, stated_version(saved(model, folder), "2.2.4")


def layer(layers, name):
    return next(entry for entry in layers if entry["config"]["name"] == name)


def edit(path, change):
    with h5py.File(path, "r+") as file:
        architecture = json.loads(file.attrs["model_config"])
        change(architecture["config"]["layers"])
        file.attrs["model_config"] = json.dumps(architecture)
    return path


def written_by(version, folder, shape, *layers, backend="tensorflow"):
    """A Sequential model in the layout of early Keras. Each layer is its class, its config, then its weights."""
    is_keras_1, path = version.startswith("1."), folder / "model.h5"
    configs = [
        {
            "class_name": kind,
            "config": {**({} if is_keras_1 else _ALSO_SAVED.get(kind, {})), "name": f"layer_{n}", **config},
        }
        for n, (kind, config, *_) in enumerate(layers)
    ]
    configs[0]["config"]["batch_input_shape"] = [None, *shape]
    with h5py.File(path, "w") as file:
        file.attrs.update(
            keras_version=version, model_config=json.dumps({"class_name": "Sequential", "config": configs})
        )
        weights = file.create_group("model_weights")
        weights.attrs["layer_names"] = [np.bytes_(entry["config"]["name"]) for entry in configs]
        weights.attrs.update({} if is_keras_1 else {"keras_version": version, "backend": backend})
        for entry, (_, _, *arrays) in zip(configs, layers, strict=True):
            group = weights.create_group(entry["config"]["name"])
            names = [
                f"{'W' if is_keras_1 else 'param'}_{number}{':0' if backend == 'tensorflow' else ''}"
                for number in range(len(arrays))
            ]
            group.attrs["weight_names"] = [np.bytes_(name) for name in names]
            group.update(dict(zip(names, arrays, strict=True)))
    return path
