"""Write the Keras files that the speed benchmark converts, unless the folder has them: FOLDER NAME…"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import tf_keras as keras
from tf_keras import layers


def small() -> Any:
    stem = [layers.Conv2D(16, 3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPool2D()]
    body = [layers.Conv2D(32, 3, activation="relu"), layers.MaxPool2D(), layers.Flatten()]
    head = [layers.Dense(64, activation="relu"), layers.Dropout(0.2), layers.Dense(10, activation="softmax")]
    return keras.Sequential([keras.Input((28, 28, 1)), *stem, *body, *head])


def dense(count: int) -> Any:
    """16 MB for each layer."""
    return keras.Sequential([keras.Input((2048,)), *(layers.Dense(2048, activation="tanh") for _ in range(count))])


def application(name: str) -> Any:
    """Batch norm takes its statistics from one batch. With its defaults, an untrained network's outputs vanish."""
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(np.random.default_rng(1).uniform(-1, 1, (4, 224, 224, 3)).astype(np.float32), training=True)
    return model


if __name__ == "__main__":
    for seed, name in enumerate(sys.argv[2:]):
        kind, _, number = name.partition("-")
        if not (path := Path(sys.argv[1], f"{name}.h5")).exists():
            keras.utils.set_random_seed(seed)
            (small() if kind == "small" else dense(int(number)) if kind == "dense" else application(name)).save(path)
            keras.backend.clear_session()
