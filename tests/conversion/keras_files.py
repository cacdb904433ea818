"""Write Keras files as other releases of Keras wrote them."""

import json

import h5py
import numpy as np


def saved(model, folder):
    model.save(folder / "model.h5")
    return folder / "model.h5"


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
        {"class_name": kind, "config": {"name": f"layer_{n}", **config}} for n, (kind, config, *_) in enumerate(layers)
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
            names = [f"w{number}{':0' if backend == 'tensorflow' else ''}" for number in range(len(arrays))]
            group.attrs["weight_names"] = [np.bytes_(name) for name in names]
            group.update(dict(zip(names, arrays, strict=True)))
    return path
