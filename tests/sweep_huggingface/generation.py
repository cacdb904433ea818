"""Greedy generation through a converted language model, and through the library's own `generate`."""

import numpy as np
import onnxruntime
import torch


def generated_by_the_library(model, prompt, count):
    """The new tokens, and the logits that chose them."""
    made = model.generate(
        **{name: torch.from_numpy(array) for name, array in prompt.items()},
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
        repetition_penalty=1.0,
        forced_eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return made.sequences[:, -count:].numpy(), torch.stack(made.logits, 1).numpy()


def generated_by(path, pairs, prompt, count):
    """The same from an ONNX model. `pairs` is the report's `state`."""
    session = onnxruntime.InferenceSession(path)
    ids, mask = prompt["input_ids"], prompt["attention_mask"]
    state = {name: first.repeat(len(ids), 0) for name, first in np.load(path.with_name("initial_state.npz")).items()}
    scores = []
    for _ in range(count):
        feed = {"input_ids": ids, "attention_mask": mask, **state}
        logits, *kept = session.run(["logits", *(pair.output for pair in pairs)], feed)
        state = {pair.input: array for pair, array in zip(pairs, kept, strict=True)}
        scores.append(logits[:, -1])
        ids, mask = logits[:, -1:].argmax(-1), np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
    return np.stack(scores, 1).argmax(-1), np.stack(scores, 1)
