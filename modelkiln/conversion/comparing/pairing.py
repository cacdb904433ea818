"""Pair the original's inputs or outputs with a candidate's: by name, else by shape where only one fits."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.report import TensorSpec


@dataclass(frozen=True)
class Pairing:
    """The candidate's name for each of the original's tensors on one side, and what is left over in either."""

    names: dict[str, str]
    by_shape: list[str]  # Those among them that no name confirms.
    only_in_the_original: list[TensorSpec]
    only_in_the_candidate: list[TensorSpec]

    def question(self, side: str) -> ModelkilnError:
        """The error that asks the caller to pair what is left."""
        own, other = (
            listed(f"{spec.name} ({spec.dtype}, {spec.shape})" for spec in specs)
            for specs in (self.only_in_the_original, self.only_in_the_candidate)
        )
        example = {f"rename_{side}s": {self.only_in_the_original[0].name: self.only_in_the_candidate[0].name}}
        return ModelkilnError(
            "needs_options",
            f"Neither names nor shapes say which {side}s belong together. The original has {own}, and the candidate "
            f"has {other}.",
            f"Rename each of the original's {side}s to the candidate's name, in the form {json.dumps(example)}.",
        )


def without_port(name: str) -> str:
    return name.removesuffix(":0")


def pair(own: Sequence[TensorSpec], given: Sequence[TensorSpec]) -> Pairing:
    offered = {without_port(spec.name): spec.name for spec in given}
    names = {spec.name: offered[without_port(spec.name)] for spec in own if without_port(spec.name) in offered}
    left = [spec for spec in own if spec.name not in names]
    right = [spec for spec in given if spec.name not in names.values()]
    # The only one on each side needs no shape. If the shapes differ, the check says so.
    fits = [(one, other) for one in left for other in right if _may_be_alike(one, other) or len(own) == len(given) == 1]
    by_shape = {
        one.name: other.name for one, other in fits if sum(one is each[0] or other is each[1] for each in fits) == 1
    }
    return Pairing(
        names | by_shape,
        list(by_shape),
        [spec for spec in left if spec.name not in by_shape],
        [spec for spec in right if spec.name not in by_shape.values()],
    )


def _may_be_alike(one: TensorSpec, other: TensorSpec) -> bool:
    if one.dtype != other.dtype or one.shape is None or other.shape is None:
        return one.dtype == other.dtype
    sizes = zip(one.shape, other.shape, strict=False)
    return len(one.shape) == len(other.shape) and all(a == b for a, b in sizes if type(a) is type(b) is int)
