"""Warn where a trace or a .pt2 is used at other sizes than it was recorded at, which its constants may hold."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.tensors import BATCH
from modelkiln.conversion.sources.pytorch.first_run import run_program
from modelkiln.conversion.sources.pytorch.program import Program

_NOTICEABLE = 1e-3  # Of an output's largest value.


def recording_edits(
    program: Program, inputs: Sequence[TensorSpec], examples: Sequence[torch.Tensor], resized: Collection[str]
) -> Iterator[Edit]:
    """`resized` names the inputs whose recorded shape the caller has changed."""
    if not program.has_traced_code:
        return
    # A frozen trace, or one inside a script, does not hold its shapes, so any free size may be a changed one.
    unknown = {new.name: new.shape or [] for old, new in zip(program.inputs, inputs, strict=True) if old.shape is None}
    free = [name for name, shape in unknown.items() if sum(not isinstance(size, int) for size in shape) > 1]
    if names := [*resized, *free]:
        summary = (
            f"The model was recorded at one size of {listed(names)}. Any number that its code worked out from that "
            "size in Python is fixed in the file, so at other sizes the result is checked against the file and may "
            "differ from the code. Keep to the recorded sizes in `inputs`, or export the model with `dynamic_shapes`."
        )
        yield Edit.assumed("resized", summary, "A recording does not show where its constants came from.", names)
    batched = [BATCH in (spec.shape or [])[:1] for spec in inputs]
    if unknown and any(batched) and _mixes_rows(program, examples, batched):
        summary = (
            "An example's results depend on the rest of its batch. The model was traced at a batch size that the file "
            "does not hold, and may be right only at that one. Give that size in `inputs`."
        )
        yield Edit.assumed("resized", summary, "A row gave other results alone than in a batch.", unknown)


def _mixes_rows(program: Program, examples: Sequence[torch.Tensor], batched: Sequence[bool]) -> bool:
    random = torch.Generator().manual_seed(0)
    feed = [torch.rand(x.shape, generator=random).to(x.dtype) if x.is_floating_point() else x for x in examples]
    rows = len(feed[batched.index(True)])
    try:
        together = run_program(program, [x.clone() for x in feed])
        alone = run_program(program, [(x[:1] if cut else x).clone() for x, cut in zip(feed, batched, strict=True)])
    except RunError:
        return False  # The trials report the sizes that it refuses.
    pairs = ((all_, one) for all_, one in zip(together.values(), alone.values(), strict=False) if all_.size)
    return any(
        one.shape != all_[:1].shape or (np.abs(one * 1.0 - all_[:1]) > _NOTICEABLE * np.abs(all_).max()).any()
        for all_, one in pairs
        if all_.shape[:1] == (rows,) and one.shape[:1] != (rows,)
    )
