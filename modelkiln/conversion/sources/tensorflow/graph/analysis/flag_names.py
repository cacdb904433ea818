"""What the name of a flag suggests. It is the last hint, and never proof."""

import re

_TRAINING = {"dropout", "learning", "train", "training"}
_TESTING = {"deploy", "deterministic", "eval", "evaluation", "infer", "inference", "predict", "test", "testing"}
_NEUTRAL = {
    *("batch", "bn", "bool", "flag", "for", "holder", "in", "input", "is", "keras", "mode", "norm", "op", "ph"),
    *("phase", "pl", "placeholder", "tf", "use"),
}


def value_for_inference(name: str) -> bool | None:
    """False for a name such as `is_training`, True for `testPhase`, and None if any word says something else."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.rpartition("/")[2])} - _NEUTRAL
    if words and (words <= _TRAINING or words <= _TESTING):
        return words <= _TESTING
    return None
