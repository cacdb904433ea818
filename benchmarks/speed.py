"""The time, memory and disk that conversions take: python -m benchmarks.speed [--help]"""

import argparse
import compileall
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks.runs import Run, command, deployment, made_in, median_of, ours, stock

FULL_SIZE = ("MobileNetV2.h5", "ResNet50.h5", "DenseNet121.h5")
TRIAL_SECONDS = 3
TORCH_SCRIPT = """
import sys, torch, torchvision
model = torchvision.models.resnet50()
model.load_state_dict(torch.load(sys.argv[1]))
torch.onnx.export(model.eval(), (torch.randn(2, 3, 224, 224),), sys.argv[3], dynamo=sys.argv[2] == "dynamo")
"""

Measure = Callable[[Path], Run]


def latencies(*models: bytes) -> list[float]:
    """Medians in milliseconds. The models take turns, so that both meet the same disturbances."""
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    sessions = [onnxruntime.InferenceSession(model, settings) for model in models]
    image = np.random.default_rng(0).random([1, *sessions[0].get_inputs()[0].shape[1:]], np.float32)
    times: list[list[float]] = [[] for _ in models]
    for _ in range(41):
        for session, own in zip(sessions, times, strict=True):
            started = time.perf_counter()
            session.run(None, {session.get_inputs()[0].name: image})
            own.append(1000 * (time.perf_counter() - started))
    return [statistics.median(own) for own in times]


def compare(name: str, mine: Run, theirs: Run) -> float:
    nodes = [len(onnx.load_from_string(run.model).graph.node) for run in (mine, theirs)]
    milliseconds = latencies(mine.model, theirs.model)
    print(
        f"{name}: {mine.seconds:.2f} s against {theirs.seconds:.2f} s, "
        f"{theirs.seconds / mine.seconds:.1f} times as fast; "
        f"{mine.megabytes:.0f} against {theirs.megabytes:.0f} MB; {nodes[0]} against {nodes[1]} nodes; "
        f"latency {milliseconds[0]:.2f} against {milliseconds[1]:.2f} ms\n"
        f"    {', '.join(f'{stage} {seconds:.2f}' for stage, seconds in mine.stages.items())}, "
        f"transfers and bookkeeping {mine.seconds - mine.stages.total():.2f} s"
    )
    return theirs.seconds / mine.seconds


def show(name: str, run: Run, more: str = "") -> None:
    ending = run.job["error"]["code"] if run.job["error"] else run.job["report"]["validation"]["verdict"]
    print(f"{name}: {ending} in {run.seconds:.1f} s, with a peak of {run.megabytes:.0f} MB. {more}", flush=True)


def keras(folder: Path, mine: Measure, count: int) -> None:
    ratios = [
        compare(path.stem, mine(path), median_of(count, partial(stock, path)))
        for path in made_in(folder, "small-0.h5", *FULL_SIZE)
    ]
    print(f"geometric mean of the full-size models: {statistics.geometric_mean(ratios[1:]):.1f} times as fast")


def pytorch(folder: Path, mine: Measure, count: int) -> None:
    (path,) = made_in(folder, "resnet-50.pt")
    show("PyTorch ResNet-50", mine(path))
    for exporter in ("dynamo", "torchscript"):
        run = median_of(count, partial(command, "-c", TORCH_SCRIPT, path.with_suffix(".weights"), exporter))
        print(f"    a script with the {exporter} exporter: {run.seconds:.1f} s and {run.megabytes:.0f} MB")


def sizes(folder: Path, mine: Measure, _count: int) -> None:
    relu, *dense = made_in(folder, "relu.onnx", "dense-30.h5", "dense-30.onnx")
    run = mine(relu)
    show("Relu at 1080p", run, f"{sum(each['size'] for each in run.job['artifacts']) / 2**20:.0f} MB are stored.")
    for path in dense:
        run, weights = mine(path), path.stat().st_size / 2**20
        memory, disk = (run.megabytes - run.at_rest_megabytes) / weights, run.disk_megabytes / weights
        show(path.name, run, f"Of its {weights:.0f} MB: {memory:.2f} times beyond the libraries; {disk:.2f} on disk.")


def nodes(folder: Path, mine: Measure, _count: int) -> None:
    few, many = map(mine, made_in(folder, "chain-2000.onnx", "chain-20000.onnx"))
    show("2,000 nodes", few)
    show("20,000 nodes", many, f"That is {many.seconds / few.seconds:.1f} times as long.")


def endless(folder: Path, _mine: Measure, count: int) -> None:
    with deployment([], trial_seconds=TRIAL_SECONDS) as (http, worker):
        run = median_of(count, partial(ours, http, worker, *made_in(folder, "endless.onnx")))
    show("An endless loop", run, f"That is {run.seconds / TRIAL_SECONDS:.1f} times the limit of a trial.")


PARTS = {part.__name__: part for part in (keras, pytorch, sizes, nodes, endless)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uploads", nargs="*", type=Path, help="further files or folders to convert")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models between runs")
    parser.add_argument("--only", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    for package in ("app", "modelkiln", "worker"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    with tempfile.TemporaryDirectory() as scratch, deployment([]) as (http, worker):

        def mine(path: Path) -> Run:
            return median_of(given.runs, partial(ours, http, worker, path))

        for name in given.only:
            PARTS[name](given.keep or Path(scratch), mine, given.runs)
        for path in given.uploads:
            show(str(path), mine(path))


if __name__ == "__main__":
    main()
