"""Quantise for a CPU, beside ONNX Runtime's own quantiser: python -m benchmarks.quantisation [NAME...]

Both start from our model.onnx and are calibrated on the same JPEG files. Errors are measured on other inputs.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from PIL import Image
from sklearn.datasets import load_sample_images

import modelkiln
from benchmarks.huggingface import latencies, session_of

Feed = dict[str, np.ndarray]
ENCODER = "Xenova/all-MiniLM-L6-v2"
MODELS = ("timm/resnet18.a1_in1k", ENCODER, "google/vit-base-patch16-224")
CALIBRATING, JUDGING = 64, 32


def pictures(name: str, folder: Path, count: int, seed: int) -> Feed:
    """Save random crops of scikit-learn's two photographs as JPEG files, and prepare them with the model's library."""
    random, photographs, crops = np.random.default_rng(seed), load_sample_images().images, []
    folder.mkdir()
    for number in range(count):
        photograph, side = photographs[number % 2], int(random.integers(120, 420))
        top, left = (int(random.integers(size - side)) for size in photograph.shape[:2])
        Image.fromarray(photograph[top : top + side, left : left + side]).save(folder / f"{number}.jpg")
        crops.append(Image.open(folder / f"{number}.jpg").convert("RGB"))
    if name.startswith("timm/"):
        settings = timm.get_pretrained_cfg(name.removeprefix("timm/")).to_dict()
        transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=settings))
        return {"pixel_values": np.stack([transform(crop).numpy() for crop in crops])}
    return dict(transformers.AutoImageProcessor.from_pretrained(name)(images=crops, return_tensors="np"))


def texts(count: int) -> Feed:
    """Runs of 128 tokens from the project's licence."""
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    runs = [" ".join(words[40 * number :]) for number in range(count)]
    return dict(tokenizer(runs, truncation=True, max_length=128, return_tensors="np"))


class Rows(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feed: Feed) -> None:
        self._rows = iter({name: array[at : at + 1] for name, array in feed.items()} for at in range(CALIBRATING))

    def get_next(self) -> Feed | None:
        return next(self._rows, None)


def try_model(name: str, scratch: Path) -> None:
    theirs, started = scratch / "theirs.onnx", time.perf_counter()
    if name == ENCODER:
        feed, options = texts(JUDGING), {"precision": "int8", "quantization": "dynamic"}
        result = modelkiln.convert(hf_hub_download(name, "onnx/model.onnx"), scratch, options)
        seconds = time.perf_counter() - started
        quantization.quantize_dynamic(scratch / "model.onnx", theirs)
    else:
        files, options = scratch / "samples", {"precision": "int8", "target": "cpu"}
        feed, samples = pictures(name, scratch / "others", JUDGING, seed=1), pictures(name, files, CALIBRATING, seed=0)
        started = time.perf_counter()
        result = modelkiln.convert(f"hf:{name}", scratch, options, samples=files)
        seconds = time.perf_counter() - started
        # Unsigned activations are its quickest form on x86.
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(scratch / "model.onnx", theirs, Rows(samples), activation_type=unsigned)
    made = result.report.reduction
    assert made
    split, spared = len(made.outliers_in_fp32), len(made.kept_in_fp32)
    print(f"{name}: {seconds:.0f} s; {made.calibration}, {split} layers split and {spared} in fp32")
    paths = {"fp32": scratch / "model.onnx", "ours": result.path, "theirs": theirs}
    sessions = list(map(session_of, paths.values()))
    exact, *_ = results = [session.run(None, feed)[0] for session in sessions]
    first = {key: array[:1] for key, array in feed.items()}
    times = np.median([latencies(sessions, first) for _ in range(9)], 0)
    for (title, path), own, milliseconds in zip(paths.items(), results, times, strict=True):
        error = np.sqrt(np.mean(np.square(own - exact))) / exact.std()
        print(
            f"    {title:7} {milliseconds:6.1f} ms {path.stat().st_size / 1e6:5.0f} MB  error {error:.3f}", flush=True
        )


if __name__ == "__main__":
    for each in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as place:
            try_model(each, Path(place))
