"""Compare Paddle's adaptive pooling with its conversion at many sizes: python -m tests.sweep_paddle

Paddle chooses its program format as it starts. With FLAGS_enable_pir_api=0 the models are saved as .pdmodel.
"""

import argparse
import fnmatch
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle.nn import functional
from paddle.static import InputSpec

from tests.probes.paddle_uploads import Calling
from tests.support import assert_close, checked, convert

FREE, FIXED = [-1, 2, -1, -1], [-1, 2, 7, 12]
SIZES = [(1, 1), (2, 9), (7, 3), (12, 15), (23, 37), (64, 50)]


def volumes(x):
    return paddle.stack([x, -x, x * x, x + 1, x], 2)


def averages(x):
    return [
        *(functional.adaptive_avg_pool2d(x, size) for size in (1, (3, 5), (7, 4), (1, 3), (11, 2))),
        functional.adaptive_avg_pool1d(x[:, :, 0], 5),
        functional.adaptive_avg_pool3d(volumes(x), (3, 2, 4)),
    ]


def maxima(x):
    return [
        *(functional.adaptive_max_pool2d(x, size) for size in (1, (4, 3), (7, 4), (9, 1))),
        functional.adaptive_max_pool1d(x[:, :, 0], 5),
        functional.adaptive_max_pool3d(volumes(x), 1),
    ]


def indices(x):
    return [
        *functional.adaptive_max_pool1d(x[:, :, 0], 3, return_mask=True),
        *functional.adaptive_max_pool2d(x, (3, 2), return_mask=True),
        *functional.adaptive_max_pool3d(volumes(x), (2, 3, 2), return_mask=True),
    ]


def channels_last(x):
    return [
        *(functional.adaptive_avg_pool2d(x.transpose([0, 2, 3, 1]), size, "NHWC") for size in (1, (2, 3))),
        functional.adaptive_avg_pool3d(volumes(x).transpose([0, 2, 3, 4, 1]), (2, 1, 5), "NDHWC"),
    ]


def computed_size(x):
    return [functional.adaptive_avg_pool2d(x, [paddle.shape(x)[axis] // 2 + 1 for axis in (2, 3)])]


def kept_size(x):
    return [functional.adaptive_avg_pool2d(x, (None, 1)), functional.adaptive_max_pool2d(x, (5, None))]


def in_a_branch(x):
    if x[0, 0, 0, 0] > 0:
        return [functional.adaptive_avg_pool2d(x, 3)]
    return [functional.adaptive_max_pool2d(x, 3)]


def doubles(x):
    return [pool(x.cast("float64"), 3) for pool in (functional.adaptive_avg_pool2d, functional.adaptive_max_pool2d)]


CASES = {
    **{f"{each.__name__}-free": (each, FREE) for each in (averages, maxima, indices, channels_last, computed_size)},
    **{f"{each.__name__}-fixed": (each, FIXED) for each in (averages, maxima, indices, channels_last, kept_size)},
    **{f"{each.__name__}-free": (each, FREE) for each in (in_a_branch, doubles)},
}


def judge(function, shape, folder, *, builds):
    """Raises unless the conversion passes and gives Paddle's results. Whole numbers make many ties."""
    layer = paddle.jit.to_static(Calling(function), [InputSpec(shape, "float32", "x")], full_graph=True)
    paddle.jit.save(layer, str(folder / "upload/inference"))
    result = convert(folder / "upload").passed()
    for seed, size in enumerate(SIZES if shape == FREE else [shape[2:]]):
        x = (np.random.default_rng(seed).standard_normal((3, 2, *size)) * 2).round().astype(np.float32)
        for actual, wanted in zip(result.run(x).values(), function(paddle.to_tensor(x)), strict=True):
            assert_close(actual, wanted.numpy())
    if builds:
        profile = {"x": {"min": [1, 2, 4, 4], "opt": [2, 2, 9, 12], "max": [4, 2, 64, 64]}}
        built = checked(folder / "upload", tensorrt={"profiles": [profile]} if shape == FREE else None)
        assert built.error is None, built.error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="shell patterns for case names")
    parser.add_argument("--build", action="store_true", help="also make a trial build with TensorRT")
    arguments = parser.parse_args()
    logging.disable(logging.CRITICAL)
    names, wrong = [name for name in CASES if any(fnmatch.fnmatch(name, each) for each in arguments.patterns)], 0
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                judge(*CASES[name], Path(scratch), builds=arguments.build)
            except Exception as error:
                wrong += 1
                print(f"{name}: {' '.join(str(error).split())[:400]}", flush=True)
    print(f"{len(names) - wrong} of {len(names)} right")
    sys.exit(wrong > 0)
