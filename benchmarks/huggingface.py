"""Convert published Hugging Face models: python -m benchmarks.huggingface [--optimum OPTIMUM_CLI] [OWNER/NAME...]

Each result is compared with its library on inputs of its own. With `--optimum`, which names that command in an
environment of its own, time, memory and latency are measured side by side.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
import torch
import transformers
from PIL import Image

import modelkiln
from benchmarks import service
from benchmarks.runs import REST_SECONDS, deployment, stage_seconds
from modelkiln.public.hub import fetch

# With Optimum's name for each one's task, since it cannot infer that from a folder.
MODELS = {
    "google-bert/bert-base-uncased": "fill-mask",
    "FacebookAI/roberta-base": "fill-mask",
    "dslim/bert-base-NER": "token-classification",
    "sentence-transformers/all-mpnet-base-v2": "feature-extraction",
    "google/vit-base-patch16-224": "image-classification",
    "facebook/detr-resnet-50": "object-detection",
    "facebook/wav2vec2-base-960h": "automatic-speech-recognition",
    "distilbert/distilbert-base-cased-distilled-squad": "question-answering",
    "microsoft/resnet-50": "image-classification",
    "facebook/dinov2-small": "feature-extraction",
    "timm/resnet18.a1_in1k": None,
    "FacebookAI/xlm-roberta-base": None,
    "facebook/bart-large-mnli": None,
}
TEXTS = ["Wolfgang lives in Berlin and repairs old clocks for the museum there. " * 8, "A short one."]


def measured(*command: object) -> tuple[float, float, bool]:
    """Seconds, the peak resident megabytes of its largest process, and whether it succeeded."""
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def megabytes() -> float:
        processes = (process.pid, *service.descendants(process.pid))
        return max(service.counter(pid, "status", "VmHWM") for pid in processes) / 1024

    with service.sampling(megabytes, 0.25) as memory:
        status = process.wait()
    return time.perf_counter() - started, max(memory), status == 0


def on_a_service(http: httpx.Client, folder: Path, scratch: Path) -> tuple[float, float]:
    """Seconds from the first byte uploaded to the last byte downloaded, and those of them that validation took."""
    time.sleep(REST_SECONDS)
    with modelkiln.Client(str(http.base_url)) as client:
        before, started = stage_seconds(http), time.perf_counter()
        client.download(job := client.wait(client.submit(folder)), "model.onnx", to=scratch)
        seconds = time.perf_counter() - started
        client.delete(job)
    return seconds, (stage_seconds(http) - before)["validate"]


def library_run(folder: Path) -> tuple[dict[str, np.ndarray], dict[str, torch.Tensor]]:
    """Inputs, and the outputs of the model as its library loads it by default."""
    config, random = json.loads((folder / "config.json").read_text()), np.random.default_rng(1)
    picture = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).resize((640, 480), Image.BICUBIC)
    if (folder / "modules.json").exists():
        import sentence_transformers

        model = sentence_transformers.SentenceTransformer(str(folder), device="cpu")
        feed = model.tokenizer(TEXTS, padding=True, return_tensors="np")
        return dict(feed), {"sentence_embedding": model.encode(TEXTS, convert_to_tensor=True)}
    if "architecture" in config:
        import timm

        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(picture)[None]
        return {"pixel_values": pixels.numpy()}, {"logits": model(pixels)}
    model = getattr(transformers, config["architectures"][0]).from_pretrained(folder)
    if model.main_input_name == "input_ids":
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        feed = tokenizer(TEXTS, padding=True, return_tensors="pt")
    elif model.main_input_name == "pixel_values":
        feed = transformers.AutoImageProcessor.from_pretrained(folder)(picture, return_tensors="pt")
    else:
        sound = np.sin(np.arange(48000) ** 1.2 / 50) + 0.1 * random.standard_normal(48000)
        feed = transformers.AutoFeatureExtractor.from_pretrained(folder)(
            sound, sampling_rate=16000, return_tensors="pt"
        )
    outputs = {name: value for name, value in model(**feed).items() if isinstance(value, torch.Tensor)}
    return {name: tensor.numpy() for name, tensor in feed.items()}, outputs


def session_of(path: Path) -> onnxruntime.InferenceSession:
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, settings)


def run(
    session: onnxruntime.InferenceSession, feed: dict[str, np.ndarray], names: list[str] | None = None
) -> list[np.ndarray]:
    """Optimum gives DETR's mask a fixed size, and drops its use."""
    given = {each.name: feed[each.name] for each in session.get_inputs() if each.name in feed}
    fixed = {
        each.name: each.shape[1:]
        for each in session.get_inputs()
        if each.name == "pixel_mask" and isinstance(each.shape[1], int)
    }
    return session.run(names, given | {name: np.ones([1, *shape], np.int64) for name, shape in fixed.items()})


def latencies(sessions: list[onnxruntime.InferenceSession], feed: dict[str, np.ndarray]) -> list[float]:
    """Medians in milliseconds. The models take turns, so that both meet the same disturbances."""
    times: list[list[float]] = [[] for _ in sessions]
    while len(times[0]) < 3 or (len(times[0]) < 21 and sum(times[0]) < 3000):
        for session, own in zip(sessions, times, strict=True):
            started = time.perf_counter()
            run(session, feed)
            own.append(1000 * (time.perf_counter() - started))
    return [statistics.median(own) for own in times]


def try_model(name: str, optimum: str | None, http: httpx.Client, scratch: Path) -> bool:
    folder = next(
        path for own, path in fetch(f"hf:{name}").items() if own.endswith(f"{name.rpartition('/')[2]}/config.json")
    ).parent
    seconds, megabytes, is_converted = measured(service.MODELKILN, "convert", folder, "-o", scratch / "ours")
    if not is_converted:
        print(f"{name}: not converted\n{(scratch / 'ours/job.log').read_text()[-1500:]}", flush=True)
        return False
    with torch.no_grad():
        feed, expected = library_run(folder)
    sessions = [session_of(scratch / "ours/model.onnx")]
    pairs = zip(run(sessions[0], feed, list(expected)), expected.values(), strict=True)
    error = max(np.abs(ours - theirs.numpy()).max() / theirs.abs().max().item() for ours, theirs in pairs)
    warnings = json.loads((scratch / "ours/report.json").read_text())["warnings"]
    print(
        f"{name}: {seconds:.1f} s, {megabytes:.0f} MB, error {error:.1e} of the largest value",
        *warnings,
        sep="\n    ",
        flush=True,
    )
    if optimum and (task := MODELS.get(name)):
        seconds, validating = on_a_service(http, folder, scratch)
        print(f"    On a service at rest: {seconds:.1f} s, of which {validating:.1f} are validation")
        seconds, megabytes, is_exported = measured(
            optimum, "export", "onnx", "--model", folder, "--task", task, scratch / "theirs"
        )
        ours, theirs = (
            latencies([*sessions, session_of(scratch / "theirs/model.onnx")], feed) if is_exported else (0, 0)
        )
        outcome = f"latency {ours:.1f} ms against its {theirs:.1f}" if is_exported else "failed"
        print(f"    Optimum: {seconds:.1f} s, {megabytes:.0f} MB; {outcome}", flush=True)
    return bool(error < 1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--optimum")
    arguments, are_right = parser.parse_args(), []
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with deployment([]) as (api, _):
        for each in arguments.names:
            with tempfile.TemporaryDirectory() as place:
                are_right.append(try_model(each, arguments.optimum, api, Path(place)))
    sys.exit(not all(are_right))
