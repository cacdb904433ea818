"""The description of a GPU, and the matching of a short name such as "L4" to a GPU's full name."""

import re

from pydantic import BaseModel

_BRANDS = ("nvidia", "tesla", "geforce")


class Gpu(BaseModel):
    """One NVIDIA GPU or MIG instance, as the driver describes it."""

    uuid: str
    name: str
    compute_capability: str


def kind_of(name: str) -> str:
    return "-".join(word for word in re.findall(r"[a-z0-9]+", name.lower()) if word not in _BRANDS)


def kinds_of(name: str) -> list[str]:
    """The short names that match a GPU, which are the runs of whole words in its name.

    So "A100" finds an A100-SXM4-40GB, and "L4" never finds an L40.
    """
    words = kind_of(name).split("-")
    return ["-".join(words[start:end]) for start in range(len(words)) for end in range(start + 1, len(words) + 1)]
