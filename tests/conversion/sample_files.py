"""Files of samples, as people have them."""

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from modelkiln.contract.steps import TRIALS


def photographs(count, seed=0):
    """Crops of real photographs, each of another size."""
    random, whole = np.random.default_rng(seed), load_sample_images().images
    for number in range(count):
        top, left, height, width = random.integers([0, 0, 50, 50], [200, 300, 200, 300])
        yield Image.fromarray(whole[number % 2][top : top + height, left : left + width])


def picture_folder(folder, count=4, ending="jpg"):
    """Write photographs, and return them as they are then decoded."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, picture in enumerate(photographs(count)):
        picture.save(folder / f"{number}.{ending}")
    return [Image.open(folder / f"{number}.{ending}").convert("RGB") for number in range(count)]


def rows_fed(converted, name):
    """Every example that the stored trials gave to an input."""
    with np.load(converted.output / TRIALS) as trials:
        return [row for key in trials.files if key.endswith(f"/in/{name}") for row in trials[key]]


def assert_fed(converted, name, examples, tolerance=1e-5):
    rows = rows_fed(converted, name)
    for number, example in enumerate(map(np.asarray, examples)):
        is_real = example.dtype.kind == "f"
        alike = [row for row in rows if row.shape == example.shape]
        assert any(
            np.allclose(row, example, atol=tolerance) if is_real else np.array_equal(row, example) for row in alike
        ), f"example {number} was not fed to {name}"
