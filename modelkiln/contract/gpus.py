"""GPUs, and which of them a name such as "L4" stands for."""

import re

from pydantic import BaseModel

_BRANDS = ("nvidia", "tesla", "geforce")


class Gpu(BaseModel):
    uuid: str
    name: str
    compute_capability: str


def kind_of(name: str) -> str:
    return "-".join(word for word in re.findall(r"[a-z0-9]+", name.lower()) if word not in _BRANDS)


def kinds_of(name: str) -> list[str]:
    """Each run of whole words in a GPU's name, so that "A100" finds an A100-SXM4-40GB and "L4" never an L40."""
    words = kind_of(name).split("-")
    return ["-".join(words[start:end]) for start in range(len(words)) for end in range(start + 1, len(words) + 1)]
