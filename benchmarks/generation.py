"""Generate text with converted language models: python -m benchmarks.generation [--optimum OPTIMUM_CLI] [MODEL...]

A model is OWNER/NAME, a folder, or `random-llama`. Each result's greedy tokens are compared with those of its library's
`generate`. With `--optimum`, which names that command in an environment of its own, a token's cost is measured side by
side.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

from benchmarks import service
from benchmarks.huggingface import measured, session_of
from modelkiln.public.hub import fetch

RANDOM_LLAMA = "random-llama"
MODELS = ("distilbert/distilgpt2", "openai-community/gpt2", RANDOM_LLAMA)
PROMPTS = ["The kiln was opened at dawn, and inside the potter found", "Once upon a time"]
NEW_TOKENS = 32
CONTEXTS = (32, 512)
ROUNDS = 5


def folder_of(name: str, scratch: Path) -> Path:
    if name == RANDOM_LLAMA:  # Rotary positions and grouped heads, at 135 million weights.
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=30, vocab_size=49152, tie_word_embeddings=True)
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(scratch / name)
        return scratch / name
    if Path(name).is_dir():
        return Path(name)
    return next(path for own, path in fetch(f"hf:{name}").items() if own.endswith("/config.json")).parent


def prompts_for(folder: Path) -> dict[str, np.ndarray]:
    """Two rows, of which the shorter is padded on the left."""
    if not (folder / "tokenizer.json").exists():
        mask = np.array([[1] * 12, [0] * 8 + [1] * 4])
        return {"input_ids": np.random.default_rng(0).integers(3, 1000, mask.shape) * mask, "attention_mask": mask}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(PROMPTS, padding=True, return_tensors="np"))


def tokens(session: onnxruntime.InferenceSession, ids: np.ndarray, mask: np.ndarray) -> Iterator[np.ndarray]:
    """Greedy tokens, from our graph or from Optimum's. Its cache has the same names, and it takes positions too."""
    shapes = {each.name: each.shape for each in session.get_inputs()}
    past = [name for name in shapes if name.startswith("past_key_values.")]
    cache = [np.zeros((len(ids), shapes[name][1], 0, shapes[name][3]), np.float32) for name in past]
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in past)]
    while True:
        feed = {"input_ids": ids, "attention_mask": mask, **dict(zip(past, cache, strict=True))}
        if "position_ids" in shapes:
            feed["position_ids"] = np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
        logits, *cache = session.run(outputs, feed)
        ids, mask = logits[:, -1:].argmax(-1), np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        yield ids


def token_costs(sessions: list[onnxruntime.InferenceSession], context: int) -> list[float]:
    """Median milliseconds for a token after the first. The models take turns, so both meet the same disturbances."""
    times: list[list[float]] = [[] for _ in sessions]
    ids = np.random.default_rng(0).integers(3, 1000, (1, context))
    for _ in range(ROUNDS):
        streams = [tokens(session, ids, np.ones_like(ids)) for session in sessions]
        for number in range(NEW_TOKENS):
            for stream, own in zip(streams, times, strict=True):
                started = time.perf_counter()
                next(stream)
                own += [1000 * (time.perf_counter() - started)] * bool(number)
    return [statistics.median(own) for own in times]


def generates_alike(folder: Path, session: onnxruntime.InferenceSession) -> bool:
    prompts, model = prompts_for(folder), transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    given = {name: torch.from_numpy(array) for name, array in prompts.items()}
    wanted = model.generate(**given, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None, pad_token_id=0)
    stream = tokens(session, prompts["input_ids"], prompts["attention_mask"])
    return np.array_equal(np.hstack([next(stream) for _ in range(NEW_TOKENS)]), wanted[:, -NEW_TOKENS:])


def megabytes_of(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("model.onnx*")) / 1e6


def try_model(name: str, optimum: str | None, scratch: Path) -> bool:
    folder, ours, theirs = folder_of(name, scratch), scratch / "ours", scratch / "theirs"
    seconds, memory, is_converted = measured(service.MODELKILN, "convert", folder, "-o", ours)
    if not is_converted:
        print(f"{name}: not converted\n{(ours / 'job.log').read_text()[-1500:]}", flush=True)
        return False
    is_right = generates_alike(folder, session := session_of(ours / "model.onnx"))
    outcome = f"{'the same' if is_right else 'OTHER'} {NEW_TOKENS} tokens"
    warnings = json.loads((ours / "report.json").read_text())["warnings"]
    print(
        f"{name}: {seconds:.0f} s, {memory:.0f} MB, a file of {megabytes_of(ours):.0f} MB, {outcome}",
        *warnings,
        sep="\n    ",
    )
    if optimum:
        command = optimum, "export", "onnx", "--model", folder, "--task", "text-generation-with-past", theirs
        seconds, memory, is_exported = measured(*command)
        print(f"    Optimum: {seconds:.0f} s, {memory:.0f} MB, a file of {megabytes_of(theirs):.0f} MB")
        for context in CONTEXTS if is_exported else ():
            own, other = token_costs([session, session_of(theirs / "model.onnx")], context)
            print(f"    After {context} tokens: {own:.1f} ms for a token, against its {other:.1f}", flush=True)
    return is_right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--optimum")
    arguments, are_right = parser.parse_args(), []
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for each in arguments.names:
        with tempfile.TemporaryDirectory() as place:
            are_right.append(try_model(each, arguments.optimum, Path(place)))
    sys.exit(not all(are_right))
